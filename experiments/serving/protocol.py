"""A request and its reply, whichever API they came through."""

import dataclasses
import json
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from turnax.envs.turns import parse_turn, split_reasoning
from turnax.experiments.data.fields import BadField, expect
from turnax.experiments.models.template import Message

Json = dict[str, Any]

MOST_TOP_LOGPROBS = 20
_MOST_STOPS, _LONGEST_STOP = 16, 256
# Fields that change the sampled distribution, with the values at which they do not.
SAMPLING: dict[str, list[Any]] = {
    "top_p": [1],
    "top_k": [0, -1],
    "min_p": [0],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
}
_KEPT = "role", "content", "tool_calls", "tool_call_id", "is_error"


class ApiError(Exception):
    """A refusal, which each API puts in its own shape."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


@dataclasses.dataclass(frozen=True)
class ChatRequest:
    model: str
    messages: list[Message]
    tools: list[Json]
    may_call: bool = True
    must_call: Sequence[str] = ()  # if any, the reply begins with a call of one of these tools
    choices: int = 1
    top_logprobs: int | None = None  # None for no log-probs at all
    parallel_calls: bool = True
    shows_reasoning: bool = True
    reasoning_tokens: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    stream: bool = False
    stream_usage: bool = False
    unsupported: Sequence[str] = ()  # fields that ask for what a policy cannot do
    # Of the Responses API: the reply whose conversation comes before `messages`, ...
    previous_id: str | None = None
    instructions: str | None = None  # ... a system prompt, which no later request inherits, ...
    reply_id: str | None = None  # ... and the id of this reply, if a later request may name it


class ChatReply(NamedTuple):
    message: Message
    input_tokens: int
    output_tokens: int
    truncated: bool  # by a limit on tokens
    stop: str | None  # the query's stop sequence that ended it
    logprobs: Sequence[
        Json
    ] = ()  # of each sampled token, in OpenAI's shape, if they were asked for

    @property
    def reasoning(self) -> str:
        return parse_turn(self.message["content"], may_be_opened=False).reasoning or ""

    @property
    def content(self) -> str:
        return split_reasoning(self.message["content"], may_be_opened=False)[1]


class Stream(Protocol):
    """The server-sent events that answer one request."""

    def start(self, input_tokens: int) -> str: ...

    def reasoning(self, piece: str, choice: int) -> str: ...

    def text(self, piece: str, choice: int) -> str: ...

    def end(self, replies: Sequence[ChatReply]) -> str:
        """Returns their tool calls, and the close. All their text has been sent."""


class Api(Protocol):
    """Each is a module."""

    def read_request(self, body: Json) -> ChatRequest: ...

    def response(self, query: ChatRequest, replies: Sequence[ChatReply]) -> Json: ...

    def stream(self, query: ChatRequest) -> Stream: ...

    def error(self, error: ApiError) -> Json: ...

    def read_response(self, body: Json) -> Message:
        """The reply in an upstream's response."""

    def join_events(self, events: Iterable[Json]) -> Json:
        """An upstream's stream as a response. It raises if the stream broke off."""


def event(data: Json, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


def conversation(messages: Sequence[Message]) -> list[Message]:
    """Without what SDKs add of their own."""
    if not messages:
        raise BadField("messages", "there are none")
    return [{key: message[key] for key in _KEPT if key in message} for message in messages]


def forced_tools(tools: Sequence[Json], name: Any = None) -> list[str]:
    """Lists the tools that a `tool_choice` leaves, which names one or else requires any."""
    offered = [tool["function"]["name"] for tool in tools]
    if not offered or (name is not None and name not in offered):
        raise BadField("tool_choice", "it asks for a tool that is not among the request's tools")
    return offered if name is None else [name]


def unsupported(body: Json, known: Collection[str], neutral: dict[str, list[Any]]) -> list[str]:
    """The fields that are neither `known`, nor null, nor at a value that changes nothing."""
    if body.get("temperature") == 0:  # these never remove the likeliest token
        known = {*known, "top_p", "top_k", "min_p"}
    return [
        key[:40]
        for key, value in body.items()
        if key not in known and value not in [None, *(SAMPLING | neutral).get(key, ())]
    ]


def optional(body: Json, key: str, kind: type, description: str) -> Any:
    return None if body.get(key) is None else expect(body[key], kind, key, description)


def number(body: Json, key: str, kind: type, least: float, most: float = math.inf) -> Any:
    value = body.get(key)
    if value is not None and not (type(value) in (int, kind) and least <= value <= most):
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise BadField(key, f"expected a {'whole ' * (kind is int)}number {span}")
    return value


def stop_sequences(body: Json, key: str) -> list[str]:
    given = body.get(key) or []
    stops = [given] if isinstance(given, str) else expect(given, list, key, "a list of strings")
    fit = all(isinstance(stop, str) and 0 < len(stop) <= _LONGEST_STOP for stop in stops)
    if len(stops) > _MOST_STOPS or not fit:
        raise BadField(
            key, f"expected at most {_MOST_STOPS} strings of 1 to {_LONGEST_STOP} characters"
        )
    return list(stops)
