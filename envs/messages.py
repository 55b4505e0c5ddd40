"""Reads an agent's message: a tool call, or a final answer."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

OPEN, CLOSE = "<final_output>", "</final_output>"
BLANKS = " \t\n\r"  # JSON's white space, which is less than Python's
ERRORS = "not a JSON tool call or answer", "unknown tool", "bad arguments"
MALFORMED, UNKNOWN_TOOL, BAD_ARGUMENTS = range(3)

_THOUGHT = re.compile(r"\s*<think>.*?</think>", re.DOTALL)
_CALL_KEYS = "name", "arguments", "parameters", "type"
_DEEPEST = 32  # levels of JSON. More would exhaust the stack of whatever walks them later.


class MessageError(ValueError):
    """A message that cannot be played. `kind` indexes `ERRORS`."""

    def __init__(self, kind: int) -> None:
        super().__init__(ERRORS[kind])
        self.kind = kind


class ToolRequest(NamedTuple):
    name: str
    arguments: Any  # as given, so perhaps not an object
    chatter: str  # the text around it, and any keys of its own invention


class FinalOutput(NamedTuple):
    body: str
    chatter: str


def read_message(message: str) -> ToolRequest | FinalOutput:
    """One `{"name": ..., "arguments": {...}}`, or one `<final_output>` block.

    The forms that chat models are trained on count too: a `<think>` block first, the call inside
    `<tool_call>` tags, `parameters` for `arguments`, and arguments as a JSON string or left out.
    """
    if thought := _THOUGHT.match(message):
        message = message[thought.end() :]
    try:
        call, chatter = json_object(message), ""
    except MessageError:
        if "<tool_call>" not in message:
            return FinalOutput(*_block(message, OPEN, CLOSE))
        body, chatter = _block(message, "<tool_call>", "</tool_call>")
        call = json_object(body)
    if not isinstance(call.get("name"), str):
        raise MessageError(MALFORMED)
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        try:
            arguments = json_object(arguments)
        except MessageError:
            arguments = None
    if extra := {key: value for key, value in call.items() if key not in _CALL_KEYS}:
        chatter += json.dumps(extra, ensure_ascii=False)
    return ToolRequest(call["name"], arguments, chatter)


def json_object(text: str) -> dict[str, Any]:
    """Strict JSON: no NaN, and no key twice, which would be two answers in one."""
    try:
        value = json.loads(
            text, object_pairs_hook=_unique, parse_float=_finite, parse_constant=_finite
        )
    except (ValueError, RecursionError):
        raise MessageError(MALFORMED) from None
    if not isinstance(value, dict) or _deeper_than(value, _DEEPEST):
        raise MessageError(MALFORMED)
    return value


def call_message(name: str, arguments: Mapping[str, Any]) -> str:
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)


def answer_message(answer: Mapping[str, Any]) -> str:
    return OPEN + json.dumps(answer, ensure_ascii=False) + CLOSE


def how_to_answer(keys: Iterable[str]) -> str:
    fields = ", ".join(f"{json.dumps(key, ensure_ascii=False)}: ..." for key in keys)
    return f"When you are done, reply with only {OPEN}{{{fields}}}{CLOSE}, in JSON."


def _block(message: str, start: str, end: str) -> tuple[str, str]:
    """What is inside the only pair of tags, and what is outside it."""
    before, _, rest = message.partition(start)
    body, closed, after = rest.partition(end)
    if not closed or message.count(start) != 1 or message.count(end) != 1:
        raise MessageError(MALFORMED)
    return body, f"{before} {after}".strip(BLANKS)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("a key comes twice")
    return value


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _deeper_than(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_deeper_than(item, levels - 1) for item in items)
