"""The layouts in which other trainers keep a conversation or a pair, and how each is read."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from turnax.experiments.data.conversations import is_trained, untrained
from turnax.experiments.data.fields import BadField, Fields, decoded, expect
from turnax.experiments.data.messages import REASONING_KEYS, read_messages
from turnax.experiments.models.template import Message

Messages = list[Message]
Parts = tuple[Messages] | tuple[Messages, Messages, Messages]  # or a prompt, chosen and rejected

_LISTS = "messages", "conversations", "traj"
_QUESTIONS = "prompt", "instruction", "query", "question", "problem", "input"
_ANSWERS = "completion", "output", "response", "solution", "answer"
_CHOSEN, _REJECTED = ("chosen", "chosen_response"), ("rejected", "rejected_response")
_SPEAKER = r"(?:### )?(Human|User|Assistant|System):[ ]?"


class Layout(NamedTuple):
    name: str
    keys: Sequence[Sequence[str]]  # a row has one of each group, as in [["a"], ["b", "b2"]]
    read: Callable[[Fields], Parts]  # gets each key with `row.take`; the rest count as unused


def find_layout(row: Fields) -> Layout:
    for layout in LAYOUTS:
        if all(any(key in row for key in group) for group in layout.keys):
            return layout
    has = ", ".join(key[:40] for key in itertools.islice(row.left, 8)) or "no keys"
    cause = ""
    if "text" in row or "input_ids" in row:
        cause = ", which is not split into turns"
    elif any(key in row for key in _QUESTIONS) != any(key in row for key in _ANSWERS):
        cause = ", and so lacks either the prompt or the answer"
    wanted = f"{', '.join(_LISTS)}, prompt and completion, or chosen and rejected"
    raise BadField("the row", f"expected one of {wanted}. It has {has}{cause}")


def text_prompt(given: Mapping[str, Any], unused: Collection[str], first: Messages) -> str | None:
    """Returns a row's prompt as it is written, if that is one text and not a list of messages.

    `unused` are the keys that its layout left, and `first` the messages that it read as the prompt.
    """
    key = next((key for key in _QUESTIONS if key in given and key not in unused), None)
    if key and given[key]:
        return given[key] if isinstance(given[key], str) else None
    chosen = next((given[key] for key in _CHOSEN if key in given), None)
    if isinstance(chosen, str) and len(first) == 1 and chosen.startswith(first[0]["content"]):
        return str(first[0]["content"])  # what the two sides of a pair begin with
    return None


def keys_beside_prompt(given: Mapping[str, Any]) -> list[str]:
    """Returns the keys whose text is added to a row's prompt."""
    keys = [key for key in ("system", "system_prompt", "history") if given.get(key)]
    if given.get("input") and any(key in given for key in _QUESTIONS if key != "input"):
        keys.append("input")
    return keys


def _chat(row: Fields) -> Parts:
    (value, field), *others = row.take_all(*_LISTS) or [row.take("conversation", "history")]
    if others:
        raise BadField(others[0][1], f"the row has {field} too, and only one can be trained")
    if isinstance(value, list) and value and isinstance(value[0], dict) and "human" in value[0]:
        rounds = (Fields(item, f"{field}[{i}]", "an object", row) for i, item in enumerate(value))
        return ([m for r in rounds for m in _side(r, "user", "human") + _answer(r, "assistant")],)
    if not (messages := read_messages(value, field, row)):
        raise BadField(field, "there are no messages")
    return (messages,)


def _completion(row: Fields) -> Parts:
    prompt, answer = _prompt(row), _answer(row, *_ANSWERS)
    if len(answer) == 1 and (reasoning := row.take_all(*REASONING_KEYS)):
        keys = {field: value for value, field in reasoning}
        answer = read_messages([answer[0] | keys], "the answer", row)
    return (prompt + answer,)


def _preferences(row: Fields) -> Parts:
    chosen, rejected = (row.take(*keys) for keys in (_CHOSEN, _REJECTED))
    for value, field in (chosen, rejected):
        expect(value, str | dict | list, field, "text or messages")
    is_chat = any(key in row for key in _LISTS) and "prompt" not in row
    prompt = _chat(row)[0] if is_chat else _prompt(row)
    texts = [value for value, _ in (chosen, rejected) if isinstance(value, str)]
    sides = list(map(_transcript, texts))
    if len(sides) < 2 or not all(side and side[:1] == (prompt or side)[:1] for side in sides):
        if not prompt and len(texts) == 2 and (start := _common_text(*texts)):
            prompt = [_say("user", start)]
            chosen, rejected = ((text[len(start) :], field) for text, field in (chosen, rejected))
        sides = [_messages(*side, "assistant", row) for side in (chosen, rejected)]
    openers = {next((m["role"] for m in side if m["role"] != "system"), None) for side in sides}
    if [m["role"] for m in prompt] == ["user"] and openers == {"user"}:
        # The sides are whole conversations, and the prompt is at most a copy of one of their turns.
        if prompt[0] not in sides[0]:
            Fields({"prompt": prompt}, "", "a prompt", row)
        prompt = []
    return _split(prompt, *sides)


def _two_conversations(row: Fields) -> Parts:
    chosen = _side(row, "user", "chosen_messages", *_LISTS)
    return _split([], chosen, _side(row, "user", "rejected_messages"))


def _rejected_response(row: Fields) -> Parts:
    """It replaces whatever follows the user's last turn."""
    rejected = _answer(row, "rejected_response")
    messages = find_layout(row).read(row)[0]
    start = max((i + 1 for i, m in enumerate(messages) if m["role"] == "user"), default=0)
    return _split(messages[:start], messages[start:], rejected)


def _openai_preferences(row: Fields) -> Parts:
    given = Fields(*row.take("input"), "an object with messages", row)
    row.left |= {"tools": given.take("tools")[0]} if "tools" in given else {}
    sides = (_answer(row, key) for key in ("preferred_output", "non_preferred_output"))
    return _split(_side(given, "user", "messages"), *sides)


# The first that fits is taken, so a layout goes before any whose keys it also has.
LAYOUTS = (
    Layout(
        "OpenAI preferences", [("preferred_output", "non_preferred_output")], _openai_preferences
    ),
    Layout("LLaMA-Factory preferences", [("chosen_messages",)], _two_conversations),
    Layout("ms-swift preferences", [("rejected_messages",)], _two_conversations),
    Layout("TRL preferences", [("prompt",), (*_CHOSEN, "rejected")], _preferences),
    Layout("LLaMA-Factory preferences", [_LISTS, (*_CHOSEN, "rejected")], _preferences),
    Layout("TRL preferences", [(*_CHOSEN, "rejected")], _preferences),
    Layout("ms-swift preferences", [("rejected_response",)], _rejected_response),
    Layout("tau-bench", [("traj",)], _chat),
    Layout("OpenAI chat", [("messages",)], _chat),
    Layout("ShareGPT", [("conversations", "conversation")], _chat),
    Layout("Alpaca", [("instruction",), _ANSWERS], _completion),
    Layout("prompt and completion", [_QUESTIONS, _ANSWERS], _completion),
    Layout("SWE-agent", [("history",)], _chat),
)


def _prompt(row: Fields) -> Messages:
    """Alpaca's `history` is trained, and its `input` follows the instruction on a new line."""
    history, where = row.take("history")
    messages: Messages = []
    for i, exchange in enumerate(expect(decoded(history, where) or [], list, where, "a list")):
        if not (isinstance(exchange, list) and list(map(type, exchange)) == [str, str]):
            raise BadField(f"{where}[{i}]", "expected a question and its answer")
        messages += map(_say, ("user", "assistant"), exchange)
    question, field = row.take(*_QUESTIONS)
    if isinstance(question, str) and "input" in row:
        detail, place = row.take("input")
        question = "\n".join(filter(None, [question, expect(detail, str, place, "text")]))
    is_cue = isinstance(question, str) and question.rstrip().endswith("Assistant:")
    turns = (is_cue and _transcript(question)) or _messages(question or [], field, "user", row)
    return messages + list(map(untrained, turns))


def _side(row: Fields, role: str, *keys: str) -> Messages:
    return _messages(*row.take(*keys), role, row)


def _answer(row: Fields, *keys: str) -> Messages:
    value, field = row.take(*keys)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return _messages(str(value) if is_number else value, field, "assistant", row)


def _messages(value: Any, field: str, role: str, row: Fields) -> Messages:
    if isinstance(value, str):
        return [_say(role, value)]
    return read_messages([value] if isinstance(value, dict) else value, field, row)


def _transcript(text: str) -> Messages:
    """The turns of a text such as hh-rlhf's, with `Human:` and `Assistant:` before them."""
    gap = "\n\n" if "\n\nAssistant:" in text else "\n"
    before, *parts = re.split(rf"(?:\A\s*|{gap}){_SPEAKER}", text)
    names = parts[::2]
    if before or "Assistant" not in names[1:]:
        return []
    roles = [{"Human": "user"}.get(name, name.lower()) for name in names]
    messages = list(map(_say, roles, parts[1::2]))
    return messages if parts[-1].strip() else messages[:-1]  # a prompt ends with `Assistant:`


def _split(prompt: Messages, chosen: Messages, rejected: Messages) -> Parts:
    """Where both sides repeat the prompt or there is none, their common start is the prompt."""
    sides = [chosen, rejected]
    bare = [list(map(untrained, part)) for part in (prompt, *sides)]
    repeats = any(all(side[i : i + len(prompt)] == bare[0] for side in bare[1:]) for i in (0, 1))
    if not prompt or (repeats and not any(map(is_trained, chosen[:1]))):
        # Each side keeps at least its last trained turn.
        last = min(max((i for i, m in enumerate(s) if is_trained(m)), default=0) for s in sides)
        shared = min(_common_length(*sides), last)
        prompt, sides = chosen[:shared], [side[shared:] for side in sides]
    if not prompt:
        raise BadField("prompt", "it is missing, and chosen and rejected have no common start")
    for key, side in zip(("chosen", "rejected"), sides, strict=True):
        if not any(map(is_trained, side)):
            raise BadField(key, "there is no assistant turn to train")
    return list(map(untrained, prompt)), sides[0], sides[1]


def _common_text(a: str, b: str) -> str:
    """Up to the end of a question, a line or else a word: the answers may begin alike."""
    common = a[: _common_length(a, b)]
    starts = (re.match(rf"(?s){end}", common) for end in (r".*(?:\?\s+|\n)", r".*\s"))
    return next((start[0] for start in starts if start), "")


def _common_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda xy: xy[0] == xy[1], zip(a, b, strict=False)))


def _say(role: str, text: str) -> Message:
    return {"role": role, "content": text}
