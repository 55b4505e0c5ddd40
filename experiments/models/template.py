"""A model's chat template as text, and how messages must be put to it, found by trying it."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jinja2

from turnax.envs.turns import GRANITE_CALLS
from turnax.experiments.core.errors import UserError, describe
from turnax.experiments.models.control_tokens import MARK

Message = dict[str, Any]  # OpenAI's shape, with reasoning in the content and a dict for arguments
Tools = Sequence[dict[str, Any]]
Render = Callable[[list[Message], Tools | None, bool], str]  # the last: add a generation prompt

QUESTION = {"role": "user", "content": "?"}
_NO_PARAMETERS = [
    {"type": "object", "properties": {}},
    {"type": "object", "properties": {}, "required": []},
]
_FUNCTION = {"name": MARK, "description": "", "parameters": _NO_PARAMETERS[-1]}
SOME_TOOLS = [{"type": "function", "function": _FUNCTION}]


class _Needs(NamedTuple):
    """What must be done to messages before the template gets them."""

    call_ids: bool  # as for Mistral's
    calls_in_content: bool  # as for SmolLM3's, which would drop them
    results_as_user: bool
    alternation: bool  # as for Gemma's
    one_system: bool  # as for Qwen3.5's, which takes a system message only at the start


class Template:
    def __init__(self, render: Render) -> None:
        self._render = render
        offer = self._text([QUESTION], SOME_TOOLS, True)
        self.knows_tools = MARK in offer
        self._call_tag = next((tag for tag in ("<tool_call>", GRANITE_CALLS) if tag in offer), "")
        # A model with named templates has another one for conversations with tools.
        self._needs = {False: self._find_needs(()), True: self._find_needs(SOME_TOOLS)}

    def text(self, messages: Sequence[Message], tools: Tools, prompt: bool) -> str:
        if not self.knows_tools:
            messages, tools = as_plain_text(messages, tools), ()
        needs = self._needs[bool(tools)]
        if needs.one_system:
            messages = _with_one_system(messages)
        if needs.calls_in_content:
            messages = [_with_calls_in_content(m, self._call_tag) for m in messages]
        if needs.results_as_user:
            messages = [m | {"role": "user"} if m["role"] == "tool" else m for m in messages]
        if needs.call_ids:
            messages = _with_ids(messages)
        if needs.alternation:
            messages = _joined(messages)
        return self._text(messages, tools, prompt)

    @functools.cached_property
    def moves_system(self) -> bool:
        """Whether it puts the system prompt in the last user turn, as Mistral's does."""
        return self._moves([{"role": "system", "content": MARK}], ())

    @functools.cached_property
    def moves_tools(self) -> bool:
        """Whether it puts the schemas there."""
        return self._moves([], SOME_TOOLS)

    def _moves(self, system: list[Message], tools: Tools) -> bool:
        answer = {"role": "assistant", "content": MARK.upper()}
        with contextlib.suppress(UserError):
            text = self.text([*system, QUESTION, answer, QUESTION], tools, True)
            before, _, after = text.partition(answer["content"])
            return MARK in after and MARK not in before
        return False

    def _find_needs(self, tools: Tools) -> _Needs:
        def attempt(*messages: Message) -> str | None:
            with contextlib.suppress(UserError):
                return self._text([QUESTION, *messages], tools, False)
            return None

        name, answer = f"{MARK}call", {"role": "assistant", "content": "."}
        call = {"role": "assistant", "content": "", "tool_calls": [tool_call(name, {})]}
        result = {"role": "tool", "content": f"{MARK}result"}
        plain, numbered = attempt(call, result), attempt(*_with_ids([call, result]))
        return _Needs(
            call_ids=plain is None and numbered is not None,
            calls_in_content=name not in (numbered or attempt(call) or ""),
            results_as_user=result["content"] not in (numbered or ""),
            alternation=attempt(QUESTION) is None,
            one_system=attempt(answer, QUESTION | {"role": "system"}, QUESTION) is None,
        )

    def _text(self, messages: Sequence[Message], tools: Tools, prompt: bool) -> str:
        try:
            return self._render(list(messages), tools or None, prompt)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the model's chat template failed: {describe(error)}") from error


def is_trained(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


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


def calls_as_text(message: Message, tag: str = "") -> str:
    """A message's content, and then its tool calls in JSON, with the tag that a model asks for."""
    calls = [
        json.dumps(
            {key: call["function"][key] for key in ("name", "arguments")}, ensure_ascii=False
        )
        for call in message.get("tool_calls", ())
    ]
    if calls and tag == GRANITE_CALLS:
        calls = [f"{tag}[{', '.join(calls)}]"]
    elif tag:
        calls = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
    return "\n".join(filter(None, [message["content"], *calls]))


def _with_calls_in_content(message: Message, tag: str) -> Message:
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": calls_as_text(message, tag)}


def _with_ids(messages: Sequence[Message]) -> list[Message]:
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


def _with_one_system(messages: Sequence[Message]) -> list[Message]:
    """The first system messages become one, and any later ones become the user's."""
    first = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    rest = [m | {"role": "user"} if m["role"] == "system" else m for m in messages[len(first) :]]
    if not first[1:]:
        return first + rest
    return [first[0] | {"content": "\n\n".join(message["content"] for message in first)}, *rest]


def _joined(messages: Sequence[Message]) -> list[Message]:
    """A user's messages in a row, such as the results of several calls, become one."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] == "user":
            message = message | {"content": f"{joined.pop()['content']}\n\n{message['content']}"}
        joined.append(message)
    return joined
