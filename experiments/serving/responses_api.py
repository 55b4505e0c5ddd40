"""OpenAI's Responses: its requests. `responses_output.py` writes the replies."""

import secrets
from collections.abc import Iterable
from typing import Any

from turnax.experiments.data.fields import BadField, expect
from turnax.experiments.data.messages import read_messages
from turnax.experiments.data.tools import read_tools
from turnax.experiments.models.template import Message
from turnax.experiments.serving.openai_api import error, read_tool_choice
from turnax.experiments.serving.protocol import (
    MOST_TOP_LOGPROBS,
    ChatRequest,
    Json,
    conversation,
    number,
    optional,
    unsupported,
)
from turnax.experiments.serving.responses_output import response, stream

__all__ = ["error", "join_events", "read_request", "read_response", "response", "stream"]

_LOGPROBS = "message.output_text.logprobs"
_HONOURED = {"model", "input", "instructions", "previous_response_id", "store", "include"}
_HONOURED |= {"tools", "tool_choice", "parallel_tool_calls", "max_output_tokens", "temperature"}
_HONOURED |= {"stream", "top_logprobs"}
_NO_EFFECT = {"metadata", "user", "safety_identifier", "service_tier", "stream_options"}
_NO_EFFECT |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
_NO_EFFECT |= {"max_tool_calls"}  # which counts only built-in tools
_NEUTRAL: dict[str, list[Any]] = {
    "background": [False],
    "truncation": ["disabled"],
    "context_management": [[]],
}
_NEUTRAL_OPTIONS: dict[str, dict[str, list[Any]]] = {
    "text": {"format": [{"type": "text"}], "verbosity": ["medium"]},
    "reasoning": {"summary": ["auto"]},
}


def read_request(body: Json) -> ChatRequest:
    listed = optional(body, "tools", list, "a list of tools") or []
    kinds = [expect(x, dict, f"tools[{i}]", "a tool").get("type") for i, x in enumerate(listed)]
    for i in (i for i, kind in enumerate(kinds) if kind != "function"):
        raise BadField(f"tools[{i}].type", "only a function can be offered to this model")
    tools = read_tools(listed, "tools")
    must_call = read_tool_choice(body, tools)
    top = number(body, "top_logprobs", int, 0, MOST_TOP_LOGPROBS)
    has_logprobs = top or _LOGPROBS in (optional(body, "include", list, "a list of names") or ())
    is_stored = optional(body, "store", bool, "true or false") is not False
    return ChatRequest(
        model=optional(body, "model", str, "a name") or "",
        messages=conversation(read_messages(_messages(body.get("input"), "input"), "input")),
        tools=tools,
        may_call=body.get("tool_choice") != "none",
        must_call=must_call or (),
        top_logprobs=(top or 0) if has_logprobs else None,
        parallel_calls=optional(body, "parallel_tool_calls", bool, "true or false") is not False,
        max_tokens=number(body, "max_output_tokens", int, 1),
        temperature=number(body, "temperature", float, 0, 2),
        stream=bool(optional(body, "stream", bool, "true or false")),
        unsupported=_refused(body) + (["tool_choice"] if must_call is None else []),
        previous_id=optional(body, "previous_response_id", str, "an id"),
        instructions=optional(body, "instructions", str, "text"),
        reply_id=f"resp_{secrets.token_hex(16)}" if is_stored else None,
    )


def read_response(body: Json) -> Message:
    (message,) = _messages(body["output"], "the reply")
    return conversation(read_messages([message], "the reply"))[0]


def join_events(events: Iterable[Json]) -> Json:
    for data in events:
        if data.get("type") in ("response.completed", "response.incomplete"):
            return dict(data["response"])
    raise BadField("the reply", "its stream broke off")


def _refused(body: Json) -> list[str]:
    fields = unsupported(body, _HONOURED | _NO_EFFECT | _NEUTRAL_OPTIONS.keys(), _NEUTRAL)
    for name, neutral in _NEUTRAL_OPTIONS.items():
        options = optional(body, name, dict, "an object") or {}
        fields += [f"{name}.{key}" for key in unsupported(options, (), neutral)]
    return fields


def _messages(items: Any, field: str) -> list[Json]:
    """Turns items into Chat Completions' messages, in which one holds all of a turn's items."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Json] = []

    def turn() -> Json:
        if not messages or messages[-1].get("role") != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    for i, item in enumerate(expect(items, list, field, "text or a list of items")):
        where = f"{field}[{i}]"
        kind = expect(item, dict, where, "an item").get("type") or "message"
        if kind == "function_call_output":
            result = {"tool_call_id": item.get("call_id"), "content": item.get("output") or ""}
            messages.append({"role": "tool"} | result)
        elif kind == "function_call":
            call = {"name": item.get("name"), "arguments": item.get("arguments")}
            turn()["tool_calls"].append({"id": item.get("call_id"), "function": call})
        elif kind == "reasoning":
            parts = _parts(item.get("content") or [], f"{where}.content")
            turn()["content"] += [part | {"type": "reasoning"} for part in parts]
        elif kind != "message":
            raise BadField(f"{where}.type", f"an item of the type {str(kind)[:40]!r} is not read")
        elif item.get("role") == "assistant":
            turn()["content"] += _parts(item.get("content"), f"{where}.content")
        else:
            messages.append({"role": item.get("role"), "content": item.get("content")})
    return messages


def _parts(content: Any, field: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    listed = expect(content, list, field, "text or a list of parts")
    return [expect(part, dict, f"{field}[{i}]", "a part") for i, part in enumerate(listed)]
