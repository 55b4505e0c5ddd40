"""A reply in OpenAI's Responses API, whole or as events. It is a list of items."""

import itertools
import secrets
import time
from collections.abc import Sequence
from typing import Any

from turnax.experiments.data.conversations import on_the_wire
from turnax.experiments.serving.protocol import ChatReply, ChatRequest, Json, Stream, event

_REASONING, _TEXT = "reasoning_text", "output_text"  # the kinds of part, one to an item


def response(query: ChatRequest, replies: Sequence[ChatReply]) -> Json:
    (reply,) = replies
    return _Response(query).finished(reply)


def stream(query: ChatRequest) -> Stream:
    return _Response(query)


class _Response:
    def __init__(self, query: ChatRequest) -> None:
        self._query = query
        self._id = query.reply_id or f"resp_{secrets.token_hex(16)}"
        self._created = int(time.time())
        self._numbers = itertools.count()
        self._texts: dict[str, str] = {}  # that have been streamed, by their kind of part

    def finished(self, reply: ChatReply) -> Json:
        is_cut = reply.truncated and "tool_calls" not in reply.message
        usage = {
            "input_tokens": reply.input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.input_tokens + reply.output_tokens,
        }
        texts = [self._item(kind, text, reply.logprobs) for kind, text in _texts(reply).items()]
        return self._begun() | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": texts + _calls(reply),
            "usage": usage,
        }

    def start(self, input_tokens: int) -> str:
        names = "created", "in_progress"
        return "".join(self._event(name, response=self._begun()) for name in names)

    def reasoning(self, piece: str, choice: int) -> str:
        return self._add(_REASONING, piece)

    def text(self, piece: str, choice: int) -> str:
        return self._add(_TEXT, piece)

    def end(self, replies: Sequence[ChatReply]) -> str:
        (reply,) = replies
        events = [self._add(kind, "") for kind in _texts(reply) if kind not in self._texts]
        events.append(self._close(reply.logprobs))
        for index, call in enumerate(_calls(reply), len(self._texts)):
            place, arguments = {"item_id": call["id"], "output_index": index}, call["arguments"]
            begun = call | {"arguments": "", "status": "in_progress"}
            done = {"name": call["name"], "arguments": arguments}
            events += [
                self._event("output_item.added", output_index=index, item=begun),
                self._event("function_call_arguments.delta", **place, delta=arguments),
                self._event("function_call_arguments.done", **place, **done),
                self._event("output_item.done", output_index=index, item=call),
            ]
        whole = self.finished(reply)
        return "".join(events) + self._event(whole["status"], response=whole)

    def _begun(self) -> Json:
        query = self._query
        choice = "required" if query.must_call else "auto" if query.may_call else "none"
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": query.model,
            "status": "in_progress",
            "error": None,
            "output": [],
            "instructions": query.instructions,
            "previous_response_id": query.previous_id,
            "parallel_tool_calls": query.parallel_calls,
            "tool_choice": choice,
            "tools": [{"type": "function"} | tool["function"] for tool in query.tools],
        }

    def _item(self, kind: str, text: str, logprobs: Sequence[Json] = ()) -> Json:
        name, part = self._id.removeprefix("resp_"), {"type": kind, "text": text}
        if kind == _REASONING:
            return {"id": f"rs_{name}", "type": "reasoning", "summary": [], "content": [part]}
        content = [part | {"annotations": [], "logprobs": logprobs}]
        message = {"role": "assistant", "status": "completed", "content": content}
        return {"id": f"msg_{name}", "type": "message"} | message

    def _add(self, kind: str, piece: str) -> str:
        events = ""
        if kind not in self._texts:
            events = self._close()
            self._texts[kind] = ""
            item = self._item(kind, "")
            begun = item | {"content": [], "status": "in_progress"}
            events += self._event(
                "output_item.added", output_index=len(self._texts) - 1, item=begun
            )
            events += self._event("content_part.added", **self._place(), part=item["content"][0])
        self._texts[kind] += piece
        return events + self._event(f"{kind}.delta", **self._place(), delta=piece, logprobs=[])

    def _close(self, logprobs: Sequence[Json] = ()) -> str:
        """Ends the text that is being streamed, if there is one."""
        if not self._texts:
            return ""
        kind, text = [*self._texts.items()][-1]
        item, place = self._item(kind, text, logprobs), self._place()
        return (
            self._event(f"{kind}.done", **place, text=text, logprobs=logprobs)
            + self._event("content_part.done", **place, part=item["content"][0])
            + self._event("output_item.done", output_index=place["output_index"], item=item)
        )

    def _place(self) -> Json:
        item = self._item([*self._texts][-1], "")
        return {"item_id": item["id"], "output_index": len(self._texts) - 1, "content_index": 0}

    def _event(self, name: str, /, **data: Any) -> str:
        kind = f"response.{name}"
        return event({"type": kind, "sequence_number": next(self._numbers)} | data, kind)


def _texts(reply: ChatReply) -> dict[str, str]:
    """A reply without calls has a message even if that is empty, so that it can be sent back."""
    texts = {_REASONING: reply.reasoning} if reply.reasoning else {}
    if reply.content or "tool_calls" not in reply.message:
        texts[_TEXT] = reply.content
    return texts


def _calls(reply: ChatReply) -> list[Json]:
    return [
        {"id": f"fc_{call['id']}", "type": "function_call", "call_id": call["id"]}
        | call["function"]
        | {"status": "completed"}
        for call in on_the_wire(reply.message).get("tool_calls", ())
    ]
