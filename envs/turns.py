"""Splits a model's turn into its reasoning, its content and its tool calls.

The kit, the server, the data readers and the report all read turns through `parse_turn`.
"""

import collections
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from turnax.envs import strict_json
from turnax.envs.xml_calls import FUNCTION, Schemas, read_function

THINK, END_THINK = "<think>", "</think>"
ANSWER, END_ANSWER = "<final_output>", "</final_output>"
END_OF_MESSAGE = "<|eom_id|>"  # ends a turn of Llama 3 that waits for a tool
BLANKS = " \t\n\r"  # JSON's white space, which is less than Python's

_CALL, _END_CALL, _PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
_TOOL_CALLS = "[TOOL_CALLS]"  # Mistral's, before a list whose calls may each have an id
GRANITE_CALLS = "<|tool_call|>"  # Granite 3's, before a list
CALL_TAGS = _CALL, _PYTHON_TAG, _TOOL_CALLS, GRANITE_CALLS
_TAGS = END_THINK, ANSWER, *CALL_TAGS
_START = re.compile("|".join([*map(re.escape, _TAGS), r'^[ \t]*(?=(?:\[\s*)?\{\s*")']), re.M)
_END = re.compile(r"<\|eo[mt]_id\|>\s*\Z")
_MENTION = re.compile(
    rf"(?<=[`'\"]){END_THINK}[`'\"]|(?<=[a-z] ){END_THINK} [a-z]+ "
)  # in a sentence
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[ \t\r]*[;,]?[ \t\r]*")
_ANSWER_TEXT = re.compile(rf"((?:(?!{ANSWER}).)*?){END_ANSWER}", re.DOTALL)
# Llama 3.1's template writes the calls of its built-in tools so, and escapes nothing.
_BUILT_IN = re.compile(r'\s*(\w+)\.call\((\w+=".*"|)\)\s*', re.DOTALL)
_BUILT_IN_NAME = re.compile(r'(?:^|", )(\w+)="')
_NAMED = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")  # in Mistral's later templates
_CALL_KEYS = "name", "arguments", "parameters", "args", "type"
_MOST_FAILURES = 64  # of each kind of start. Each can cost a pass over the text.


class ParsedCall(NamedTuple):
    name: str
    arguments: Any  # as the model wrote them, so perhaps not an object
    other_keys: dict[str, Any]  # of the model's own invention


class ParsedTurn(NamedTuple):
    reasoning: str | None  # None if the turn has no reasoning tags
    content: str
    calls: tuple[ParsedCall, ...]


class _Span(NamedTuple):
    tag: str  # that opens it, or "" for bare JSON
    start: int
    end: int
    calls: tuple[ParsedCall, ...] = ()


def parse_turn(
    text: str,
    tools: Collection[str] | None = None,
    *,
    may_be_opened: bool = True,
    schemas: Schemas = (),
) -> ParsedTurn:
    """Reads `<tool_call>` blocks, another family's tagged calls, or else JSON. It never raises.

    Given the names of `tools`, only a well-formed call of one of them counts. What is not a call
    stays in the content, and nothing inside the reasoning is a call. `may_be_opened` says that
    the chat template may have written `<think>`, so that the turn holds only `</think>`. The
    tools' `schemas` give the arguments of a call in XML their types. Without one, they are text.
    """
    thought, rest = split_reasoning(_END.sub("", text), may_be_opened=may_be_opened)
    spans = [
        span
        for span in _spans(rest, schemas)
        if span.tag == ANSWER or (span.calls and all(_fits(call, tools) for call in span.calls))
    ]
    if any(span.tag for span in spans):
        spans = [span for span in spans if span.tag and span.calls]
    edges = [0, *(edge for span in spans for edge in (span.start, span.end)), len(rest)]
    content = "".join(rest[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    reasoning = thought.strip().removeprefix(THINK).removesuffix(END_THINK).strip()
    calls = tuple(call for span in spans for call in span.calls)
    return ParsedTurn(reasoning if thought else None, content.strip() if calls else content, calls)


def split_reasoning(text: str, *, may_be_opened: bool = True) -> tuple[str, str]:
    """The reasoning with its tags and the space after them, and the rest. Nothing is dropped."""
    if text.lstrip().startswith(THINK):
        end = text.index(END_THINK) + len(END_THINK) if END_THINK in text else len(text)
    elif may_be_opened and END_THINK in text:
        tags = (span for span in _spans(text) if span.tag == END_THINK)
        end = next((tag.end for tag in tags if not _MENTION.match(text, tag.start)), 0)
    else:
        end = 0
    end = end and _after_space(text, end)
    return text[:end], text[end:]


def with_reasoning(reasoning: str, content: str) -> str:
    return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{content}"


def final_output(content: str) -> tuple[str, str] | None:
    """What is inside the content's only answer block, and what is outside it."""
    for _, start, end, _ in (span for span in _spans(content) if span.tag == ANSWER):
        outside = f"{content[:start]} {content[end:]}".strip(BLANKS)
        if ANSWER in outside or END_ANSWER in outside:
            break
        return content[start + len(ANSWER) : end - len(END_ANSWER)], outside
    return None


def _spans(text: str, schemas: Schemas = ()) -> Iterator[_Span]:
    """A tag inside a JSON string is text, so the scan steps over each value that it reads."""
    at, failures = 0, collections.Counter[str]()
    while match := _START.search(text, at):
        tag = match[0].strip()
        at = max(match.end(), match.start() + 1)
        if failures[tag] < _MOST_FAILURES:
            try:
                at, calls = _read(tag, text, match.end(), schemas)
            except ValueError:
                failures[tag] += 1
            else:
                yield _Span(tag, match.start(), at, calls)


def _read(tag: str, text: str, at: int, schemas: Schemas) -> tuple[int, tuple[ParsedCall, ...]]:
    """Where what the tag opens ends, and its calls. It raises `ValueError` if that is broken."""
    if tag == END_THINK:
        return at, ()
    if tag == _CALL and FUNCTION.match(text, at):
        name, typed, end = read_function(text, at, schemas)
        if not text.startswith(_END_CALL, end):
            raise ValueError(f"expected {_END_CALL}")
        return end + len(_END_CALL), (ParsedCall(name, typed, {}),)
    if tag == _CALL:
        value, end = _json_then(_END_CALL, text, at)
        return end, _calls([value])
    if tag == ANSWER:
        try:
            return _json_then(END_ANSWER, text, at)[1], ()
        except ValueError:
            if code := _ANSWER_TEXT.match(text, at):
                return code.end(), ()
            raise
    if tag == _PYTHON_TAG and (built_in := _BUILT_IN.fullmatch(text, at)):
        _, *parts = _BUILT_IN_NAME.split(built_in[2][:-1])
        arguments = dict(zip(parts[::2], parts[1::2], strict=True))
        return len(text), (ParsedCall(built_in[1], arguments, {}),)
    if tag == _TOOL_CALLS and (named := _NAMED.match(text, at)):
        arguments, end = strict_json.value_at(text, named.end())
        return end, (ParsedCall(named[1], arguments, {}),)
    values, at = list[Any](), _after_space(text, at)
    while not values or text.startswith("{", at):
        value, at = strict_json.value_at(text, at)
        values.append(value)
        at = _after(_SEPARATOR, text, at)
    known = (*_CALL_KEYS, "id") if tag == _TOOL_CALLS else _CALL_KEYS
    return at, _calls(values, known) if text[at : at + 1] in ("", "\n") else ()


def _json_then(closing: str, text: str, at: int) -> tuple[Any, int]:
    value, at = strict_json.value_at(text, _after_space(text, at))
    if not text.startswith(closing, at := _after_space(text, at)):
        raise ValueError(f"expected {closing}")
    return value, at + len(closing)


def _calls(values: list[Any], known: Collection[str] = _CALL_KEYS) -> tuple[ParsedCall, ...]:
    """All of them, or none if any is not a call."""
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) and isinstance(item.get("name"), str) for item in items):
        return ()
    return tuple(
        ParsedCall(item["name"], _arguments(item), {k: item[k] for k in item if k not in known})
        for item in items
    )


def _arguments(call: dict[str, Any]) -> Any:
    arguments = call.get("arguments", call.get("parameters", call.get("args", {})))
    try:
        return strict_json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return None


def _fits(call: ParsedCall, tools: Collection[str] | None) -> bool:
    if tools is None:
        return True
    return call.name in tools and isinstance(call.arguments, dict) and not call.other_keys


def _after(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def _after_space(text: str, at: int) -> int:
    return _after(_SPACE, text, at)
