"""Anthropic's Messages."""

import json
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

from turnax.experiments.data.fields import BadField, expect
from turnax.experiments.data.json_rows import parse_json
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
    forced_tools,
    number,
    optional,
    stop_sequences,
    unsupported,
)

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_DELTAS = "text", "thinking", "partial_json"
_HONOURED = {"model", "messages", "system", "tools", "max_tokens", "temperature", "stop_sequences"}
_HONOURED |= {"stream", "thinking"}
_NO_EFFECT = {"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"}
_NO_EFFECT |= {"user_profile_id", "workspace_id"}
_NEUTRAL: dict[str, list[Any]] = {
    "tool_choice": ["auto", "none", "any", "tool"],
    "output_config": [{}],
}


def read_request(body: Json) -> ChatRequest:
    messages = conversation(_messages(body.get("messages"), "messages"))
    if system := body.get("system"):
        messages[:0] = _messages([{"role": "system", "content": system}], "system")
    tools = optional(body, "tools", list, "a list of tools") or []
    choice = optional(body, "tool_choice", dict, "an object") or {}
    thinking = optional(body, "thinking", dict, "an object") or {}
    fields = body | {"tool_choice": choice.get("type")}
    refused = unsupported(fields, _HONOURED | _NO_EFFECT, _NEUTRAL)
    # Those of other types have schemas that only Anthropic's own models know.
    kinds = (
        expect(tool, dict, f"tools[{i}]", "a tool").get("type") for i, tool in enumerate(tools)
    )
    refused += [f"tools[{i}].type" for i, kind in enumerate(kinds) if kind not in (None, "custom")]
    offered = read_tools(tools, "tools")
    named = {"any": None, "tool": choice.get("name", "")}
    kind = str(choice.get("type"))
    return ChatRequest(
        model=optional(body, "model", str, "a name") or "",
        messages=messages,
        tools=offered,
        must_call=forced_tools(offered, named[kind]) if kind in named else (),
        may_call=choice.get("type") != "none",
        parallel_calls=not choice.get("disable_parallel_tool_use"),
        shows_reasoning=thinking.get("type") in ("enabled", "adaptive")
        and thinking.get("display") != "omitted",
        reasoning_tokens=number(thinking, "budget_tokens", int, 1),
        max_tokens=number(body, "max_tokens", int, 1),
        temperature=number(body, "temperature", float, 0, 2),
        stop=stop_sequences(body, "stop_sequences"),
        stream=bool(optional(body, "stream", bool, "true or false")),
        unsupported=refused,
    )


def response(query: ChatRequest, replies: Sequence[ChatReply]) -> Json:
    (reply,) = replies
    texts = {"thinking": reply.reasoning * query.shows_reasoning, "text": reply.content}
    content = [_block(kind, text) for kind, text in texts.items() if text] + _tool_uses(reply)
    head = _head(query, reply.input_tokens, reply.output_tokens)
    return head | _ending(reply) | {"content": content}


def stream(query: ChatRequest) -> Stream:
    return _Stream(query)


def error(error: ApiError) -> Json:
    other = "api_error" if error.status >= 500 else "invalid_request_error"
    details = {"type": _ERRORS.get(error.status, other), "message": str(error)}
    return {"type": "error", "error": details}


def read_response(body: Json) -> Message:
    message = {"role": "assistant", "content": body["content"]}
    return conversation(_messages([message], "the reply"))[0]


def join_events(events: Iterable[Json]) -> Json:
    blocks: dict[int, Json] = {}
    for data in events:
        if data["type"] == "content_block_start":
            blocks[data["index"]] = dict.fromkeys(_DELTAS, "") | data["content_block"]
        elif data["type"] == "content_block_delta":
            for key in _DELTAS:
                blocks[data["index"]][key] += data["delta"].get(key, "")
        elif data["type"] == "message_stop":
            for block in blocks.values():
                if block["partial_json"]:
                    block["input"] = parse_json(block["partial_json"])
            return {"content": list(blocks.values())}
    raise BadField("the reply", "its stream broke off")


def _messages(value: Any, field: str) -> list[Message]:
    for i, message in enumerate(expect(value, list, field, "a list of messages")):
        role = expect(message, dict, f"{field}[{i}]", "a message").get("role")
        if role not in ("user", "assistant", "system"):
            raise BadField(f"{field}[{i}].role", "expected user or assistant")
        expect(message.get("content"), str | list, f"{field}[{i}].content", "text or blocks")
    return read_messages(value, field, separator="\n")


def _block(kind: str, text: str) -> Json:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


class _Stream:
    def __init__(self, query: ChatRequest) -> None:
        self._query, self._blocks = query, list[str]()

    def start(self, input_tokens: int) -> str:
        return _event("message_start", message=_head(self._query, input_tokens, 0))

    def reasoning(self, piece: str, choice: int) -> str:
        return self._add("thinking", piece) if self._query.shows_reasoning else ""

    def text(self, piece: str, choice: int) -> str:
        return self._add("text", piece)

    def _add(self, kind: str, piece: str) -> str:
        events = ""
        if kind not in self._blocks:
            index, block = len(self._blocks), _block(kind, "")
            events = self._close() + _event("content_block_start", index=index, content_block=block)
            self._blocks.append(kind)
        delta = {"type": f"{kind}_delta", kind: piece}
        return events + _event("content_block_delta", index=len(self._blocks) - 1, delta=delta)

    def _close(self) -> str:
        return _event("content_block_stop", index=len(self._blocks) - 1) * bool(self._blocks)

    def end(self, replies: Sequence[ChatReply]) -> str:
        (reply,) = replies
        events = [self._close()]
        for index, use in enumerate(_tool_uses(reply), len(self._blocks)):
            delta = {"type": "input_json_delta", "partial_json": json.dumps(use["input"])}
            events += [
                _event("content_block_start", index=index, content_block=use | {"input": {}}),
                _event("content_block_delta", index=index, delta=delta),
                _event("content_block_stop", index=index),
            ]
        usage = {"output_tokens": reply.output_tokens}
        events.append(_event("message_delta", delta=_ending(reply), usage=usage))
        return "".join(events) + _event("message_stop")


def _event(name: str, **data: Any) -> str:
    return event({"type": name, **data}, name)


def _head(query: ChatRequest, input_tokens: int, output_tokens: int) -> Json:
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": query.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": input_tokens, "output_tokens": output_tokens},
    }


def _ending(reply: ChatReply) -> Json:
    if "tool_calls" in reply.message:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    reason = "stop_sequence" if reply.stop else "max_tokens" if reply.truncated else "end_turn"
    return {"stop_reason": reason, "stop_sequence": reply.stop}


def _tool_uses(reply: ChatReply) -> list[Json]:
    return [
        {"type": "tool_use", "id": call["id"], "name": function["name"]}
        | {"input": function["arguments"]}
        for call in reply.message.get("tool_calls", ())
        for function in [call["function"]]
    ]
