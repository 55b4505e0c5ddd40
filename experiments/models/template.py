"""A model's chat template as text: what it writes for a turn, found by trying it.

Templates are written to show a history, and many change an assistant's turn on the way: they drop
its reasoning, or the text beside a call. A trained turn must instead be what the model would sample
after the generation prompt.
"""

import functools
import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jinja2

from turnax.envs.turns import END_THINK, THINK, parse_turn, split_reasoning
from turnax.experiments.core.errors import UserError, describe
from turnax.experiments.models.control_tokens import MARK

Message = dict[str, Any]  # OpenAI's shape, with reasoning in the content and a dict for arguments
Tools = Sequence[dict[str, Any]]
Render = Callable[[list[Message], Tools | None, bool], str]  # the last: add a generation prompt

_QUESTION = {"role": "user", "content": "?"}
_NO_PARAMETERS = [
    {"type": "object", "properties": {}},
    {"type": "object", "properties": {}, "required": []},
]
_PROMPTS_REASONING = re.compile(rf"(?:{THINK}\s*(?:{END_THINK}\s*)?)?\Z")


class Template:
    def __init__(self, render: Render) -> None:
        self._render = render
        tool = {"name": MARK, "description": "", "parameters": _NO_PARAMETERS[-1]}
        tools = [{"type": "function", "function": tool}]
        offer = self._text([_QUESTION], tools, True)
        self.knows_tools, self._asks_for_tags = MARK in offer, "<tool_call>" in offer
        call = {"role": "assistant", "content": "", "tool_calls": [tool_call(MARK, {})]}
        plain, numbered = (self._attempt([_QUESTION, x]) for x in [call, *_with_ids([call])])
        self._needs_ids = plain is None and numbered is not None  # as Mistral's does
        self._drops_calls = plain is not None and MARK not in plain  # as SmolLM3's does
        self._must_alternate = self._attempt([_QUESTION] * 2) is None  # as in Gemma's
        prompt = self.text([_QUESTION], (), True)
        self._header = _PROMPTS_REASONING.sub("", prompt)
        begun = prompt[len(self._header) :]
        self.disables_reasoning = END_THINK in begun
        # What the generation prompt has written of the turn, which the model must close.
        self.reasoning_start = "" if self.disables_reasoning else begun

    def text(self, messages: list[Message], tools: Tools, prompt: bool) -> str:
        if not self.knows_tools:
            messages, tools = as_plain_text(messages, tools), ()
        elif self._drops_calls:
            messages = [_with_calls_in_content(m, self._asks_for_tags) for m in messages]
        messages = _with_ids(messages) if self._needs_ids else messages
        return self._text(_joined(messages) if self._must_alternate else messages, tools, prompt)

    def after_turn(self, messages: list[Message], prompt: bool) -> str:
        turn = {"role": "assistant", "content": f"{MARK}turn"}
        return self.text([_QUESTION, turn, *messages], (), prompt).partition(turn["content"])[2]

    def turn(self, message: Message, ends: Collection[str]) -> str:
        """What follows the generation prompt, up to the token among `ends` that closes it."""
        thought, content = split_reasoning(message["content"])
        if thought and END_THINK not in thought:  # it was cut short, and the turn has nothing else
            return thought.lstrip().removeprefix(self.reasoning_start.strip()).lstrip("\n")
        # Or the template would take a tag in the content or a call for the end of the reasoning.
        both = json.dumps([content, message.get("tool_calls", [])])
        content, calls = json.loads(both.replace(END_THINK, f"{MARK}tag"))
        if self.disables_reasoning or self.reasoning_start or not self._keeps_reasoning:
            text = self._reasoning(thought) + split_reasoning(self._said(content, calls, ends))[1]
        else:
            text = self._said(thought + content, calls, ends)
        return text.replace(f"{MARK}tag", END_THINK)

    def with_calls_read(self, message: Message, tools: Tools) -> Message:
        """Moves calls from the content to `tool_calls`, so that they get the model's own syntax."""
        names = [tool.get("function", tool).get("name") for tool in tools]
        thought, rest = split_reasoning(message["content"])
        is_plain = not (
            self.knows_tools or "<" in rest or "[TOOL_CALLS]" in rest
        )  # bare JSON is then the model's syntax
        if message.get("tool_calls") or not names or is_plain or not self._calls_can_be_read:
            return message
        turn = parse_turn(message["content"], names)
        if not turn.calls:
            return message
        content = thought + turn.content if turn.content else thought.rstrip()
        calls = [tool_call(call.name, call.arguments) for call in turn.calls]
        return message | {"content": content, "tool_calls": calls}

    def _reasoning(self, thought: str) -> str:
        if self.disables_reasoning:
            return ""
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
        whole = self.text([_QUESTION, message], (), False)
        if not whole.startswith(self._header):  # the template opens past turns differently
            return calls_as_text(message)
        text = whole[len(self._header) :]
        return text[: min((text.find(end) + len(end) for end in ends if end in text), default=None)]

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
        text = text.removesuffix(self.after_turn([], False))
        return bool(parse_turn(text, [MARK]).calls)

    def _attempt(self, messages: list[Message]) -> str | None:
        try:
            return self._text(messages, (), False)
        except UserError:
            return None

    def _text(self, messages: list[Message], tools: Tools, prompt: bool) -> str:
        try:
            return self._render(messages, tools or None, prompt)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the model's chat template failed: {describe(error)}") from error


def tool_call(name: str, arguments: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def as_plain_text(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """For a model with no place for tools: their schemas, calls and results in ordinary turns."""
    plain = [
        {"role": "user" if m["role"] == "tool" else m["role"], "content": calls_as_text(m)}
        for m in messages
    ]
    if not tools:
        return plain
    system = plain.pop(0)["content"] if plain and plain[0]["role"] == "system" else ""
    return [{"role": "system", "content": system_with_tools(system, tools)}, *plain]


def system_with_tools(system: str, tools: Tools) -> str:
    """The system message for a template that has no place for tools."""
    if not tools:
        return system
    functions = [dict(tool.get("function", tool)) for tool in tools]
    for function in functions:
        if function.get("parameters") in _NO_PARAMETERS:
            del function["parameters"]
    lines = [json.dumps(function, ensure_ascii=False) for function in functions]
    how = 'To call a tool, reply with only {"name": ..., "arguments": {...}}. The tools:'
    return "\n".join([system, how, *lines]).lstrip("\n")


def calls_as_text(message: Message, tagged: bool = False) -> str:
    """A message's content, and then each of its tool calls as a line of JSON."""
    calls = [
        json.dumps(
            {key: call["function"][key] for key in ("name", "arguments")}, ensure_ascii=False
        )
        for call in message.get("tool_calls", ())
    ]
    calls = [f"<tool_call>\n{call}\n</tool_call>" for call in calls] if tagged else calls
    return "\n".join(filter(None, [message["content"], *calls]))


def _with_calls_in_content(message: Message, tagged: bool) -> Message:
    return {"role": message["role"], "content": calls_as_text(message, tagged)}


def _with_ids(messages: list[Message]) -> list[Message]:
    """Of nine characters. Each result answers the call in the same place of the turn before."""
    numbered, results = [], 0
    for message in messages:
        if calls := message.get("tool_calls"):
            message = message | {
                "tool_calls": [x | {"id": f"call{i:05}"} for i, x in enumerate(calls)]
            }
        results = results + 1 if message["role"] == "tool" else 0
        numbered.append(message | {"tool_call_id": f"call{results - 1:05}"} if results else message)
    return numbered


def _joined(messages: list[Message]) -> list[Message]:
    """A user's messages in a row, such as the results of several calls, become one."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] == "user":
            message = message | {"content": f"{joined.pop()['content']}\n\n{message['content']}"}
        joined.append(message)
    return joined
