"""A client of an OpenAI-compatible endpoint. The official SDK retries, with backoff."""

import contextlib
import json
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from turnax.envs import messages
from turnax.envs.turns import parse_turn
from turnax.experiments.config.loading import with_secrets
from turnax.experiments.config.schema import EndpointConfig
from turnax.experiments.core.addresses import is_loopback_url, key_variable_of
from turnax.experiments.core.errors import UserError, describe
from turnax.experiments.core.redaction import redacted, secrets_in
from turnax.experiments.models.template import Message, Tools, as_plain_text, calls_as_text

A = TypeVar("A")
B = TypeVar("B")
_LENGTH_FIELDS = "max_tokens", "max_completion_tokens"  # OpenAI's own newer models need the second
_TOO_LONG = re.compile(r"context.(length|window|size)|(prompt|input) is too long", re.IGNORECASE)


class Reply(NamedTuple):
    text: str
    input_tokens: float
    output_tokens: float
    truncated: bool  # by a token limit


class TooLongError(Exception):
    pass


class Client:
    def __init__(self, model: str, url: str, config: EndpointConfig) -> None:
        try:
            import openai
        except ImportError:
            raise UserError("an endpoint needs the SDK: pip install 'turnax[openai]'") from None
        self._model, self.config = model, config
        self._body = with_secrets(config.body, "endpoint.body")
        self._lock, self._next_request, self._has_answered = threading.Lock(), 0.0, False
        try:
            # A provider's key goes to that provider alone, unless the user names its variable.
            provider = key_variable_of(url)
            self._key = os.environ.get(config.key_variable or provider or "", "").strip()
            self._is_openai = provider == "OPENAI_API_KEY"
            account = dict.fromkeys(["OpenAI-Organization", "OpenAI-Project"], openai.Omit())
            self._client = openai.OpenAI(
                base_url=url,
                api_key=self._key or "none",  # local servers take any, and the SDK insists on one
                default_headers=None if self._is_openai else account,
                max_retries=config.retries,
                timeout=config.timeout,
                http_client=openai.DefaultHttpxClient(
                    event_hooks={"request": [self._pace]}, trust_env=not is_loopback_url(url)
                ),
            )
        except Exception as error:  # of the HTTP library that the SDK happens to use
            raise UserError(f"cannot use the endpoint of {model}: {describe(error)}") from None

    def each(self, function: Callable[[A], B], items: Iterable[A]) -> list[B]:
        """For a function that asks, as many at once as the config allows."""
        pool = ThreadPoolExecutor(self.config.parallel)
        try:
            return list(pool.map(function, items))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def ask(
        self,
        history: Sequence[Message],
        tools: Tools,
        temperature: float,
        max_tokens: int | None = None,
        all_calls: bool = False,
    ) -> Reply:
        import openai

        native = self.config.native_tools and bool(tools)
        body: dict[str, Any] = {"temperature": temperature} | ({"tools": tools} if native else {})
        if not self._body.keys() & _LENGTH_FIELDS:
            body[_LENGTH_FIELDS[self._is_openai]] = max_tokens
        body = {k: v for k, v in (body | self._body).items() if v is not None}
        wire: Any = _with_tool_calls(history) if native else as_plain_text(history, tools)
        try:
            completion = self._client.chat.completions.create(
                model=self._model, messages=wire, extra_body=body
            )
            reply = _read(completion, all_calls)
        except (openai.APIError, AttributeError, LookupError, TypeError, ValueError) as error:
            status = getattr(error, "status_code", None) or 500
            said = str(error).replace(self._key, "...") if self._key else str(error)
            said = redacted(said, secrets_in(self._body))
            why = f"{type(error).__name__}: {' '.join(said.split())[:300]}"
            if self._has_answered and status in (400, 413) and _TOO_LONG.search(str(error)):
                raise TooLongError from None
            if self._has_answered and (status in (400, 408, 409, 429) or status >= 500):
                raise ConnectionError(why) from None
            if status in (401, 403) and not self._key:
                why += ". No key was sent: endpoint.key_variable names the variable that holds it"
            # What fails from the start, or for its key or its name, would fail in every episode.
            raise UserError(f"the endpoint of {self._model} gave no completion: {why}") from None
        self._has_answered = True
        return reply

    def _pace(self, request: object) -> None:
        """Before every request, retries included."""
        if self.config.requests_per_minute:
            with self._lock:
                time.sleep(max(self._next_request - time.monotonic(), 0))
                self._next_request = time.monotonic() + 60 / self.config.requests_per_minute


def named_client(name: str, config: EndpointConfig) -> Client | None:
    """Of a name such as MODEL@URL, and None for any other kind of name."""
    if not (match := re.fullmatch(r"(?:(.*?)@)?(https?://)([^/]*@)?(.*)", name)):
        return None
    model, scheme, login, rest = match.groups()
    if not model or login:
        raise UserError(
            "name an endpoint as MODEL@URL, with its key in the variable that "
            "endpoint.key_variable names"
        )
    return Client(model, scheme + rest, config)


def _read(completion: Any, all_calls: bool) -> Reply:
    """Most environments take one call a turn, so only the first is played unless `all_calls`."""
    message, usage = completion.choices[0].message, completion.usage
    text, calls = message.content or "", []
    for call in (message.tool_calls or [])[: None if all_calls else 1]:
        arguments: Any = call.function.arguments or {}
        with contextlib.suppress(messages.MessageError, TypeError):  # the environment will object
            arguments = messages.json_object(arguments)
        calls.append(messages.call_message(call.function.name, arguments))
    if text.strip():
        text += "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    elif calls:
        text = "\n".join(calls)
    counts = (getattr(usage, name, None) for name in ("prompt_tokens", "completion_tokens"))
    read, said = (math.nan if count is None else float(count) for count in counts)
    return Reply(str(text), read, said, completion.choices[0].finish_reason == "length")


def _with_tool_calls(history: Sequence[Message]) -> list[Message]:
    """The API wants each call as `tool_calls`, and a `tool` message only in answer to one."""
    wire: list[Message] = []
    waiting: list[str] = []
    for i, message in enumerate(history):
        role, content = message["role"], message["content"]
        if role == "tool" and waiting:
            wire.append({"role": role, "content": content, "tool_call_id": waiting.pop(0)})
            continue
        content, calls = _calls(message) if role == "assistant" else (content, [])
        waiting = [f"c{i:05d}{j:03d}" for j in range(len(calls))]  # some servers want 9 characters
        wire.append({"role": "user" if role == "tool" else role, "content": content})
        if calls and [m["role"] for m in history[i + 1 :][: len(calls)]] == ["tool"] * len(calls):
            wire[-1]["tool_calls"] = [
                {"id": name, "type": "function", "function": call}
                for name, call in zip(waiting, calls, strict=True)
            ]
        else:
            wire[-1]["content"], waiting = calls_as_text(message), []
    return wire


def _calls(message: Message) -> tuple[str, list[dict[str, str]]]:
    content, calls = message["content"], [c["function"] for c in message.get("tool_calls", ())]
    with contextlib.suppress(messages.MessageError):
        if not calls and isinstance(said := messages.read_message(content), messages.ToolRequest):
            content, calls = said.chatter, [said._asdict()]
    if not calls and (turn := parse_turn(content)).calls:  # several, each with its own result
        content, calls = turn.content, [call._asdict() for call in turn.calls]
    return content, [
        {"name": call["name"], "arguments": json.dumps(call["arguments"] or {}, ensure_ascii=False)}
        for call in calls
    ]
