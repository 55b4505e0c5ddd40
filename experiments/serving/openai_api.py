"""OpenAI's Chat Completions."""

import secrets
import time
from collections.abc import Iterable, Sequence
from typing import Any

from turnax.experiments.data.conversations import on_the_wire
from turnax.experiments.data.fields import BadField
from turnax.experiments.data.messages import read_messages
from turnax.experiments.data.tools import read_tools
from turnax.experiments.models.template import Message
from turnax.experiments.serving.protocol import (
    MOST_TOP_LOGPROBS,
    ApiError,
    ChatReply,
    ChatRequest,
    Json,
    Stream,
    conversation,
    event,
    forced_tools,
    number,
    optional,
    stop_sequences,
    unsupported,
)

_ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MOST_CHOICES = 128
_HONOURED = {
    "model",
    "messages",
    "tools",
    "parallel_tool_calls",
    "n",
    "temperature",
    "seed",
    "stop",
}
_HONOURED |= {"max_tokens", "max_completion_tokens", "stream", "stream_options"}
_HONOURED |= {"tool_choice", "logprobs", "top_logprobs"}
_NO_EFFECT = {"metadata", "user", "safety_identifier", "store", "service_tier", "prediction"}
_NO_EFFECT |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
_NEUTRAL: dict[str, list[Any]] = {
    "function_call": ["none"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "logit_bias": [{}],
    "functions": [[]],
    "verbosity": ["medium"],
}


def read_request(body: Json) -> ChatRequest:
    tools = read_tools(body.get("tools"), "tools")
    must_call = read_tool_choice(body, tools)
    has_logprobs = optional(body, "logprobs", bool, "true or false")
    top = number(body, "top_logprobs", int, 0, MOST_TOP_LOGPROBS) or 0
    if top and not has_logprobs:
        raise BadField("top_logprobs", "it needs logprobs to be true")
    limits = [number(body, key, int, 1) for key in ("max_completion_tokens", "max_tokens")]
    options = optional(body, "stream_options", dict, "an object") or {}
    return ChatRequest(
        model=optional(body, "model", str, "a name") or "",
        messages=conversation(read_messages(body.get("messages"), "messages")),
        tools=tools,
        must_call=must_call or (),
        choices=number(body, "n", int, 1, _MOST_CHOICES) or 1,
        top_logprobs=top if has_logprobs else None,
        may_call=body.get("tool_choice") != "none",
        parallel_calls=optional(body, "parallel_tool_calls", bool, "true or false") is not False,
        max_tokens=limits[0] or limits[1],
        temperature=number(body, "temperature", float, 0, 2),
        seed=number(body, "seed", int, -(2**63), 2**64),
        stop=stop_sequences(body, "stop"),
        stream=bool(optional(body, "stream", bool, "true or false")),
        stream_usage=bool(options.get("include_usage")),
        unsupported=unsupported(body, _HONOURED | _NO_EFFECT, _NEUTRAL)
        + (["tool_choice"] if must_call is None else []),
    )


def read_tool_choice(body: Json, tools: Sequence[Json]) -> list[str] | None:
    """Lists the tools of which one must be called. It is None for a choice of an unknown kind."""
    match body.get("tool_choice"):
        case None | "auto" | "none":
            return []
        case "required":
            return forced_tools(tools)
        case {"type": "function", "function": {"name": str(name)}}:
            return forced_tools(tools, name)
        case {"type": "function", "name": str(name)}:  # as the Responses API spells it
            return forced_tools(tools, name)
    return None


def response(query: ChatRequest, replies: Sequence[ChatReply]) -> Json:
    choices = []
    for index, reply in enumerate(replies):
        message = on_the_wire(reply.message) | {"content": reply.content}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        choices.append({"index": index, "message": message} | _ending(query, reply))
    return _head(query, "chat.completion") | {"choices": choices, "usage": _usage(replies)}


def stream(query: ChatRequest) -> Stream:
    return _Stream(query)


def error(error: ApiError) -> Json:
    other = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERRORS.get(error.status, other)
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}


def read_response(body: Json) -> Message:
    return conversation(read_messages([body["choices"][0]["message"]], "the reply"))[0]


def join_events(events: Iterable[Json]) -> Json:
    message: Json = {"role": "assistant", "content": "", "reasoning_content": "", "reasoning": ""}
    calls: dict[int, Json] = {}
    choices = [choice for chunk in events for choice in chunk.get("choices") or ()]
    if not any(choice.get("finish_reason") for choice in choices):
        raise BadField("the reply", "its stream broke off")
    for delta in (choice.get("delta") or {} for choice in choices):
        for key in ("content", "reasoning_content", "reasoning"):
            message[key] += delta.get(key) or ""
        for part in delta.get("tool_calls") or ():
            call = calls.setdefault(part["index"], {"function": {"name": "", "arguments": ""}})
            call["id"] = part.get("id") or call.get("id")
            for key in call["function"]:
                call["function"][key] += (part.get("function") or {}).get(key) or ""
    return {"choices": [{"message": message | {"tool_calls": list(calls.values())}}]}


class _Stream:
    def __init__(self, query: ChatRequest) -> None:
        self._query = query
        self._head = _head(query, "chat.completion.chunk")

    def start(self, input_tokens: int) -> str:
        opening = {"role": "assistant", "content": ""}
        return "".join(self._chunk(choice, opening) for choice in range(self._query.choices))

    def reasoning(self, piece: str, choice: int) -> str:
        return self._chunk(choice, {"reasoning_content": piece})

    def text(self, piece: str, choice: int) -> str:
        return self._chunk(choice, {"content": piece})

    def end(self, replies: Sequence[ChatReply]) -> str:
        events = []
        for choice, reply in enumerate(replies):
            for i, call in enumerate(on_the_wire(reply.message).get("tool_calls", ())):
                events.append(self._chunk(choice, {"tool_calls": [call | {"index": i}]}))
            events.append(self._chunk(choice, {}, **_ending(self._query, reply)))
        if self._query.stream_usage:
            events.append(event(self._head | {"choices": [], "usage": _usage(replies)}))
        return "".join(events) + "data: [DONE]\n\n"

    def _chunk(self, choice: int, delta: Json, **ending: Any) -> str:
        own = {"index": choice, "delta": delta, "finish_reason": None} | ending
        return event(self._head | {"choices": [own]})


def _head(query: ChatRequest, kind: str) -> Json:
    name = f"chatcmpl-{secrets.token_hex(12)}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": query.model}


def _ending(query: ChatRequest, reply: ChatReply) -> Json:
    reason = "length" if reply.truncated else "stop"
    return {
        "finish_reason": "tool_calls" if "tool_calls" in reply.message else reason,
        "logprobs": None if query.top_logprobs is None else {"content": reply.logprobs},
    }


def _usage(replies: Sequence[ChatReply]) -> Json:
    read, sampled = replies[0].input_tokens, sum(reply.output_tokens for reply in replies)
    return {"prompt_tokens": read, "completion_tokens": sampled, "total_tokens": read + sampled}
