"""OpenAI's Chat Completions."""

import secrets
import time
from collections.abc import Iterable
from typing import Any

from turnax.experiments.data.conversations import on_the_wire
from turnax.experiments.data.fields import BadField
from turnax.experiments.data.messages import read_messages
from turnax.experiments.data.tools import read_tools
from turnax.experiments.models.template import Message
from turnax.experiments.serving.protocol import (
    ApiError,
    ChatReply,
    ChatRequest,
    Json,
    Stream,
    conversation,
    event,
    number,
    optional,
    stop_sequences,
    unsupported,
)

_ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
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
_NO_EFFECT = {"metadata", "user", "safety_identifier", "store", "service_tier", "prediction"}
_NO_EFFECT |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
_NEUTRAL: dict[str, list[Any]] = {
    "tool_choice": ["auto", "none"],
    "function_call": ["none"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "logprobs": [False],
    "logit_bias": [{}],
    "functions": [[]],
    "top_logprobs": [0],
    "verbosity": ["medium"],
}


def read_request(body: Json) -> ChatRequest:
    if body.get("n") not in (None, 1):
        raise BadField("n", "only one choice can be sampled. Send the request once for each")
    limits = [number(body, key, int, 1) for key in ("max_completion_tokens", "max_tokens")]
    options = optional(body, "stream_options", dict, "an object") or {}
    return ChatRequest(
        model=optional(body, "model", str, "a name") or "",
        messages=conversation(read_messages(body.get("messages"), "messages")),
        tools=read_tools(body.get("tools"), "tools"),
        may_call=body.get("tool_choice") != "none",
        parallel_calls=optional(body, "parallel_tool_calls", bool, "true or false") is not False,
        max_tokens=limits[0] or limits[1],
        temperature=number(body, "temperature", float, 0, 2),
        seed=number(body, "seed", int, -(2**63), 2**64),
        stop=stop_sequences(body, "stop"),
        stream=bool(optional(body, "stream", bool, "true or false")),
        stream_usage=bool(options.get("include_usage")),
        unsupported=unsupported(body, _HONOURED | _NO_EFFECT, _NEUTRAL),
    )


def response(query: ChatRequest, reply: ChatReply) -> Json:
    message = on_the_wire(reply.message) | {"content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if "tool_calls" in message:
        message["content"] = message["content"] or None
    choice = {"index": 0, "message": message, "finish_reason": _reason(reply), "logprobs": None}
    return _head(query, "chat.completion") | {"choices": [choice], "usage": _usage(reply)}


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
        self._head, self._with_usage = _head(query, "chat.completion.chunk"), query.stream_usage

    def start(self, input_tokens: int) -> str:
        return self._chunk({"role": "assistant", "content": ""})

    def reasoning(self, piece: str) -> str:
        return self._chunk({"reasoning_content": piece})

    def text(self, piece: str) -> str:
        return self._chunk({"content": piece})

    def end(self, reply: ChatReply) -> str:
        calls = enumerate(on_the_wire(reply.message).get("tool_calls", ()))
        events = [self._chunk({"tool_calls": [call | {"index": i}]}) for i, call in calls]
        events.append(self._chunk({}, _reason(reply)))
        if self._with_usage:
            events.append(event(self._head | {"choices": [], "usage": _usage(reply)}))
        return "".join(events) + "data: [DONE]\n\n"

    def _chunk(self, delta: Json, reason: str | None = None) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return event(self._head | {"choices": [choice]})


def _head(query: ChatRequest, kind: str) -> Json:
    name = f"chatcmpl-{secrets.token_hex(12)}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": query.model}


def _reason(reply: ChatReply) -> str:
    ending = "length" if reply.truncated else "stop"
    return "tool_calls" if "tool_calls" in reply.message else ending


def _usage(reply: ChatReply) -> Json:
    read, sampled = reply.input_tokens, reply.output_tokens
    return {"prompt_tokens": read, "completion_tokens": sampled, "total_tokens": read + sampled}
