"""What a chat template writes for the agent's turn and after it, found by trying it.

Templates are written to show a history, and many change an assistant's turn on the way: they drop
its reasoning, or the text beside a call. A trained turn must instead be what the model would sample
after the generation prompt.
"""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from turnax.envs.turns import END_THINK, THINK, parse_turn, split_reasoning
from turnax.experiments.core.errors import UserError
from turnax.experiments.models.control_tokens import MARK
from turnax.experiments.models.template import (
    QUESTION,
    SOME_TOOLS,
    Message,
    Template,
    Tools,
    calls_as_text,
    tool_call,
)

_PROMPTS_REASONING = re.compile(rf"{THINK}\s*(?:{END_THINK}\s*)?\Z")


class TurnFormat:
    """The format of a turn that follows the messages `before`, in a conversation with `tools`."""

    def __init__(self, template: Template, before: Sequence[Message], tools: Tools) -> None:
        self._template = template
        # What a template would move to the last user turn has been shown in the first.
        self._before = [m for m in before if m["role"] != "system" or not template.moves_system]
        self._tools = () if tools and template.moves_tools else tools
        self.prompt = self._text([], True)
        self._header = without_reasoning(self.prompt)
        self._begun = self.prompt[len(self._header) :]  # what it has written of the turn
        self.disables_reasoning = END_THINK in self._begun
        self.reasoning_start = reasoning_start(self.prompt)

    def after_turn(self, messages: Sequence[Message], prompt: bool) -> str:
        """Returns the text that closes a turn, and then these messages."""
        turn = {"role": "assistant", "content": f"{MARK}turn"}
        return self._text([turn, *messages], prompt).partition(turn["content"])[2]

    @functools.cached_property
    def for_replies(self) -> "TurnFormat":
        """This format, without its tools if they change no reply. They are slow to render."""
        if not self._tools:
            return self
        text = ' "a" \n'  # which shows whether a template trims or quotes
        user, result = ({"role": role, "content": text, "name": "a"} for role in ("user", "tool"))
        with contextlib.suppress(UserError):
            brief = TurnFormat(self._template, self._before, ())
            trials = [user], [result, result]
            if all(brief.after_turn(x, True) == self.after_turn(x, True) for x in trials):
                return brief
        return self

    def shows(self, message: Message) -> bool:
        """Whether the template itself would write all of a turn's text and calls."""
        calls = message.get("tool_calls")
        if not calls or self._joins_text_and_calls:
            return True
        return not message["content"] and (len(calls) == 1 or self._joins_calls)

    def drops_reasoning_of(self, message: Message) -> bool:
        """Whether the template would drop a turn's finished reasoning, as DeepSeek's does."""
        thought, _ = split_reasoning(message["content"])
        return END_THINK in thought and not (self.disables_reasoning or self._keeps_reasoning)

    def unfinished(self, message: Message) -> str:
        """Returns what follows the generation prompt in a turn that the model is to go on with."""
        if self.drops_reasoning_of(message):
            thought, content = split_reasoning(message["content"])
            return self._reasoning(thought) + content
        whole = unfinished_text(self._template, [*self._before, message], self._tools)
        return whole[len(self._header) :] if whole.startswith(self._header) else message["content"]

    def turn(self, message: Message, ends: Collection[str]) -> str:
        """What follows the generation prompt, up to the token among `ends` that closes it."""
        thought, content = split_reasoning(message["content"])
        if thought and END_THINK not in thought:  # it was cut short, and the turn has nothing else
            return thought.lstrip().removeprefix(self.reasoning_start.strip()).lstrip("\n")
        # Or the template would take a tag in the content or a call for the end of the reasoning.
        both = json.dumps([content, message.get("tool_calls", [])])
        content, calls = json.loads(both.replace(END_THINK, f"{MARK}tag"))
        thought = "" if self.disables_reasoning else thought
        text = self._in_the_templates_own_way(thought + content, calls, ends)
        if text is None:
            text = self._reasoning(thought) + split_reasoning(self._said(content, calls, ends))[1]
        return text.replace(f"{MARK}tag", END_THINK)

    def with_calls_read(self, message: Message, tools: Tools) -> Message:
        """Moves calls from the content to `tool_calls`, so that they get the model's own syntax."""
        if message["role"] != "assistant":
            return message
        names = [tool.get("function", tool).get("name") for tool in tools]
        thought, rest = split_reasoning(message["content"])
        is_plain = not (
            self._template.knows_tools or "<" in rest or "[TOOL_CALLS]" in rest
        )  # bare JSON is then the model's syntax
        if message.get("tool_calls") or not names or is_plain or not self._calls_can_be_read:
            return message
        turn = parse_turn(message["content"], names, schemas=tools)
        if not turn.calls:
            return message
        content = thought + turn.content if turn.content else thought.rstrip()
        calls = [tool_call(call.name, call.arguments) for call in turn.calls]
        return message | {"content": content, "tool_calls": calls}

    def _in_the_templates_own_way(
        self, content: str, calls: list[Any], ends: Collection[str]
    ) -> str | None:
        """Returns None if it drops reasoning, or begins the turn unlike its generation prompt."""
        if not (self.disables_reasoning or self._keeps_reasoning):
            return None
        text = self._said(content, calls, ends)
        return text[len(self._begun) :] if text.startswith(self._begun) else None

    def _reasoning(self, thought: str) -> str:
        if not self.reasoning_start:
            return thought
        return f"{thought.strip().removeprefix(THINK)[: -len(END_THINK)].strip()}\n{END_THINK}\n\n"

    def _said(self, content: str, calls: list[Any], ends: Collection[str]) -> str:
        """Llama's and Mistral's templates take no text beside calls, and Llama's only one call.

        There each part gets a line.
        """
        if not calls or self._joins_text_and_calls:
            return self._rendered(content, calls, ends)
        lines = [self._rendered(content, [], ends)] if content else []
        parts = [calls] if self._joins_calls else [[call] for call in calls]
        *first, last = lines + [self._rendered("", part, ends) for part in parts]
        for end in ends:
            first = [line.removesuffix(end) for line in first]
        return "\n".join([*first, last])

    def _rendered(self, content: str, calls: list[Any], ends: Collection[str] = ()) -> str:
        message: Message = {"role": "assistant", "content": content}
        message |= {"tool_calls": calls} if calls else {}
        whole = self._text([message], False)
        if not whole.startswith(self._header):  # the template opens past turns differently
            return calls_as_text(message)
        text = whole[len(self._header) :]
        if places := [text.find(end) + len(end) for end in ends if end in text]:
            return text[: min(places)]
        return text.removesuffix(self._closing)

    @functools.cached_property
    def _closing(self) -> str:
        return self.after_turn([], False)

    @functools.cached_property
    def _keeps_reasoning(self) -> bool:
        return MARK in self._rendered(f"{THINK}{MARK}{END_THINK}?", [])

    @functools.cached_property
    def _joins_calls(self) -> bool:
        return self._holds("", [tool_call(MARK, {})] * 2) >= 2

    @functools.cached_property
    def _joins_text_and_calls(self) -> bool:
        return self._holds(MARK, [tool_call(MARK, {})] * 2) >= 3

    def _holds(self, content: str, calls: list[Any]) -> int:
        """How many of a turn's marks the template writes."""
        try:
            return self._rendered(content, calls).count(MARK)
        except UserError:
            return 0

    @functools.cached_property
    def _calls_can_be_read(self) -> bool:
        text = self._rendered("", [tool_call(MARK, {"a": 1})])
        return bool(parse_turn(text, [MARK]).calls)

    def _text(self, messages: Sequence[Message], prompt: bool) -> str:
        return self._template.text([*self._before, *messages], self._tools, prompt)


def without_reasoning(prompt: str) -> str:
    """Returns a generation prompt without the reasoning tags that it may end with."""
    return _PROMPTS_REASONING.sub("", prompt)


def reasoning_start(prompt: str) -> str:
    """Returns the `<think>` that a generation prompt leaves for the model to close, if any."""
    match = _PROMPTS_REASONING.search(prompt)
    return match[0] if match and END_THINK not in match[0] else ""


def unfinished_text(template: Template, messages: Sequence[Message], tools: Tools) -> str:
    """Renders up to the end of the last content, as transformers' `continue_final_message` does."""
    *earlier, last = messages
    end = f"{MARK}end"
    text = template.text([*earlier, last | {"content": f"{last['content']}{end} "}], tools, False)
    text, found, rest = text.rpartition(end)
    if not found:
        raise UserError("the model's chat template drops the text that a prompt ends with")
    return text if rest.startswith(" ") else text.rstrip()  # the template trims each turn


def system_messages(messages: Iterable[Message]) -> list[Message]:
    return list(itertools.takewhile(lambda message: message["role"] == "system", messages))


def looks_back(template: Template, phrases: Iterable[str]) -> bool:
    """Whether a turn's format depends on more than the system prompt and the tools.

    A template may number the turns, or look in the user's messages for one of its `phrases`.
    """
    answer = {"role": "assistant", "content": "."}
    call = {"role": "assistant", "content": "", "tool_calls": [tool_call(MARK, {})]}
    result = {"role": "tool", "content": "?"}

    def formats(histories: list[list[Message]], reply: Message, tools: Tools) -> set[Any]:
        found = set()
        for history in histories:
            with contextlib.suppress(UserError):
                own = TurnFormat(template, history, tools)
                begun = own.reasoning_start, own.disables_reasoning
                found.add((*begun, own.after_turn([reply], True)))
        return found

    longer: list[list[Message]] = [[QUESTION, answer, QUESTION], [QUESTION, call, result]]
    worded = [[QUESTION | {"content": phrase}] for phrase in phrases]
    after_user = formats([[QUESTION], *longer, *worded], QUESTION, ())
    after_result = formats([[QUESTION], *longer], result, SOME_TOOLS)
    return len(after_user) > 1 or len(after_result) > 1
