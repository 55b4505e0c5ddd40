"""Finds the messages in text that has been through a chat template, without knowing the model.

Tasks are split before a model is loaded, and must be the same tasks for every model. So this goes
by the ways in which templates mark a turn. What it finds is compared and measured, and is never
what a model reads.
"""

import re

from turnax.envs.turns import parse_turn
from turnax.experiments.models.template import Message
from turnax.experiments.models.turn_format import system_messages, without_reasoning

_ROLES = {
    "system": ("system", "developer", "<<sys>>", "[system_prompt]", "[available_tools]"),
    "user": ("user", "human", "prompter", "instruction", "[inst]", "<</sys>>"),
    "assistant": ("assistant", "model", "chatbot", "response", "[/inst]"),
    "tool": ("tool", "ipython", "observation"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_WORD = "|".join(name for name in _ROLE_OF if name.isalpha())
_BRACKETED = "|".join(re.escape(name) for name in _ROLE_OF if not name.isalpha())

_TAG = r"<[^<>\s]{1,40}>"
_BAR = r"[|\uff5c]"
_WELL_KNOWN = r"</?s>|<[be]os>|<end_of_turn>|\[gMASK\]|<sop>"
# No text matches two of these ways, or a run of them would take exponential time.
_CONTROL = rf"<{_BAR}[^<>\s]{{1,40}}>|<(?!{_BAR})[^<>\s]{{1,40}}\|>|{_WELL_KNOWN}"
_OPENERS = (
    rf"{_TAG}(?P<after_tag>{_WORD})(?:\r?\n|{_CONTROL}|\Z)",  # as ChatML, Llama 3 and Gemma do
    rf"<{_BAR}(?P<in_tag>{_WORD})(?:_token|_start)?{_BAR}>",  # as Phi-3 and DeepSeek do
    rf"(?P<bracketed>{_BRACKETED})",  # as Llama 2 and Mistral do
)
_MARKED_TURN = re.compile("|".join(_OPENERS), re.IGNORECASE)
_NAMED_TURN = re.compile(
    r"(?:### ?|\b)(System|User|Human|Assistant|Instruction|Response):", re.IGNORECASE
)
_FIRST_MARKER = re.compile(_CONTROL)
_LEADING = re.compile(rf"(?:\s*(?:{_CONTROL}))*")
_CLOSING = re.compile(rf"(?:(?:{_CONTROL})\s*)+\Z")
_LAST_TAG = re.compile(rf"{_TAG}\Z")
_LONGEST_CLOSING = 200  # characters
_RESULT_TAGS = re.compile(r"</?tool_response>")

# Gemma and Mistral put the system message in the first user turn, and Llama 3 the tools.
_JOINS_SYSTEM = re.compile(r"<start_of_turn>|\[INST\]|\n\nGiven the following functions, ")
_MOST_PARAGRAPHS = 64


def readings(text: str, *, is_declared: bool = False) -> list[list[Message]]:
    """Returns each list of messages that could have given this prompt, the most literal first.

    There are none if it marks no turns. Names such as `User:` mark turns only in a text that
    begins with a marker or `is_declared` to be templated, or that begins and ends with a name.
    """
    if not (is_declared or _has_markers(text.strip())):
        return []
    messages = _turns(text, _MARKED_TURN) or _turns(text, _NAMED_TURN)
    if not messages:
        return []
    systems = system_messages(messages)
    if len(systems) == len(messages) or not _JOINS_SYSTEM.search(text):
        return [messages]
    first, *later = messages[len(systems) :]
    paragraphs = first["content"].split("\n\n", _MOST_PARAGRAPHS)
    found = [messages]
    for i in range(1, len(paragraphs)):
        system = "\n\n".join([*(message["content"] for message in systems), *paragraphs[:i]])
        question = first | {"content": "\n\n".join(paragraphs[i:])}
        found.append([{"role": "system", "content": system}, question, *later])
    return found


def _has_markers(text: str) -> bool:
    if _FIRST_MARKER.match(text) or _MARKED_TURN.match(text):
        return True
    return bool(_NAMED_TURN.match(text)) and text.lower().endswith(("assistant:", "response:"))


def _turns(text: str, opener: re.Pattern[str]) -> list[Message]:
    """Text before the first turn is a system message. The cue to answer is no message."""
    matches = list(opener.finditer(text))
    roles = [_ROLE_OF.get(match[match.lastindex or 0].lower(), "user") for match in matches]
    if "user" not in roles:
        return []
    ends = [match.start() for match in matches] + [len(text)]
    messages = [{"role": "system", "content": _without_markers(text[: ends[0]])}]
    for match, role, end in zip(matches, roles, ends[1:], strict=True):
        is_last = end == len(text)
        is_closed = match.lastgroup == "after_tag" and not is_last
        content = _without_markers(text[match.end() : end], is_closed)
        if role == "assistant" and not is_last:
            content = parse_turn(content).content  # a message holds its calls apart
        elif content.startswith("<tool_response>"):
            messages += _results(content)
            continue
        messages.append({"role": role, "content": content})
    earlier = [m for m in messages[:-1] if m["content"] or m["role"] == "assistant"]
    is_cue = not without_reasoning(messages[-1]["content"])
    return earlier if is_cue else [*earlier, messages[-1]]


def _results(content: str) -> list[Message]:
    texts = (text.strip() for text in _RESULT_TAGS.split(content))
    return [{"role": "tool", "content": text} for text in texts if text]


def _without_markers(text: str, is_closed: bool = False) -> str:
    """A turn that `is_closed` ends with a marker, even if that is not a well-known one."""
    text = _LEADING.sub("", text, count=1).strip().removesuffix("[/SYSTEM_PROMPT]")
    tail = max(len(text) - _LONGEST_CLOSING, 0)
    closing = _CLOSING.search(text, tail)
    if closing is None and is_closed:
        closing = _LAST_TAG.search(text, tail)
    return text[: closing.start()].rstrip() if closing else text
