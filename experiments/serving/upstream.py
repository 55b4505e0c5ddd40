"""Pass-through: another server answers, and what passes is recorded."""

import asyncio
import collections
import contextlib
import dataclasses
import json
import logging
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
from starlette.responses import Response, StreamingResponse

from turnax.experiments.core.addresses import checked_url, is_loopback_url, key_variable_of
from turnax.experiments.core.errors import UserError, describe
from turnax.experiments.core.redaction import redacted
from turnax.experiments.data.fields import BadField
from turnax.experiments.models.template import Message
from turnax.experiments.serving import store
from turnax.experiments.serving.earlier_replies import EarlierReplies, UnknownReply
from turnax.experiments.serving.http import HttpRequest, json_object
from turnax.experiments.serving.protocol import ApiError, ChatRequest, Json, event
from turnax.experiments.serving.recorder import KEY_START, Recorder, Turn, histories, history_after

_log = logging.getLogger(__name__)
_SENT = "anthropic-", "openai-", "content-type", "user-agent", "idempotency-key"
_RETURNED = "content-type", "retry-after", "x-should-retry", "request-id", "x-request-id"
_REMEMBERED = 4096  # requests and turns outside any episode, which a later request can follow
_DATA = re.compile(rb"^data: ?(\{.*)$", re.MULTILINE)
_LAST_EVENT = re.compile(
    rb'^data: ?(\[DONE\]|\{\s*"type": ?"(message_stop|response\.(in)?complete))', re.MULTILINE
)
_KEY_FORMS = {
    "OPENAI_API_KEY": re.compile(r"sk-(proj-|svcacct-|admin-|\w+T3BlbkFJ)"),
    "ANTHROPIC_API_KEY": re.compile(r"sk-ant-"),
}
_Keep = Callable[[bytes], Awaitable[None]]


class Upstream:
    def __init__(self, url: str, key: str | None, server_key: str | None, folder: Path) -> None:
        url = checked_url(url, "the upstream")
        self._url = url if urlsplit(url).path else f"{url}/v1"
        self._key, self._server_key, self._folder = key, server_key, folder
        self._client = httpx2.AsyncClient(
            timeout=httpx2.Timeout(None, connect=30),  # the client knows how long it will wait
            limits=httpx2.Limits(max_connections=None),
            trust_env=not is_loopback_url(url),
        )
        self._loose: collections.OrderedDict[str, Recorder] = collections.OrderedDict()
        self._earlier = EarlierReplies()
        self._writing, self._has_withheld = asyncio.Lock(), False

    async def answer(self, call: HttpRequest) -> Response:
        body = json_object(call.body, call.keys)
        try:
            keep = self._keeper(call, call.api.read_request(body))
        except (
            ValueError,
            UnknownReply,
        ) as error:  # it may read what turnax cannot, such as an image
            _log.warning("a call is passed on and not recorded. %s", error)
            keep = _forget
        response = await self._send(call)
        if response.is_success and body.get("stream"):
            return StreamingResponse(_relay(response, call, keep), headers=_headers(response))
        return await _whole(response, call, keep)

    async def count_tokens(self, call: HttpRequest) -> Response:
        return await _whole(await self._send(call), call, _forget)

    def release(self, recorder: Recorder) -> None:
        """It holds nothing for an episode."""

    async def close(self) -> None:
        await self._client.aclose()

    def _keeper(self, call: HttpRequest, query: ChatRequest) -> _Keep:
        if query.choices > 1:
            raise BadField("n", "only a call with one choice is recorded")
        query = self._earlier.completed(query, call.recorder)
        recorder = call.recorder or self._conversation_of(call, query)
        (number,) = recorder.numbers(call.digest, call.is_retry)
        parent, new_messages = recorder.find(query)

        async def keep(content: bytes) -> None:
            try:
                body = _body(call, query, content)
                reply = _reply(call, body)
                named = dataclasses.replace(query, reply_id=query.reply_id and body["id"])
                self._earlier.keep(named, call.recorder, reply)
                history = history_after(query, reply)
                recorder.add(number, Turn(parent, new_messages, reply, query.tools, history, None))
                recorder.policy = recorder.policy or query.model
                if call.recorder is None:  # nobody will say when it is over
                    self._remember(history, recorder)
                    async with self._writing:
                        await asyncio.to_thread(store.write, self._folder, recorder)
            except (
                ValueError,
                LookupError,
                TypeError,
                AttributeError,
                ApiError,
                UserError,
            ) as error:
                _log.warning("a reply is passed on and not recorded. %s", describe(error))

        return keep

    def _conversation_of(self, call: HttpRequest, query: ChatRequest) -> Recorder:
        """Outside any episode, requests belong together if one retries or extends another."""
        request = call.digest.hex()
        marks = [*histories(query.tools, query.messages), *[request] * (call.is_retry is not False)]
        recorder = next((self._loose[x] for x in reversed(marks) if x in self._loose), Recorder())
        self._remember(request, recorder)
        return recorder

    def _remember(self, mark: str, recorder: Recorder) -> None:
        self._loose[mark] = recorder
        if len(self._loose) > _REMEMBERED:
            self._loose.popitem(last=False)

    async def _send(self, call: HttpRequest) -> httpx2.Response:
        headers = {name: x for name, x in call.headers.items() if name.startswith(_SENT)}
        # As the bytes that came, which need not be ASCII.
        raw = [(k.encode(), x.encode("latin-1")) for k, x in (headers | self._login(call)).items()]
        url = self._url + call.route
        request = self._client.build_request("POST", url, headers=raw, content=call.body)
        with _reaching(call):
            return await self._client.send(request, stream=True)

    def _login(self, call: HttpRequest) -> dict[str, str]:
        """The upstream's key if there is one, or else the client's. Never one of this server's."""
        if self._key and call.route.startswith("/messages"):
            return {"x-api-key": self._key}
        if self._key:
            return {"authorization": f"Bearer {self._key}"}
        given = {k: v for k, v in call.headers.items() if k in ("authorization", "x-api-key")}
        ours = [key for key in (KEY_START, self._server_key) if key]
        given = {name: x for name, x in given.items() if not any(key in x for key in ours)}
        # An SDK sends its provider's key to any base URL, and its user may not know that it does.
        owners = {_provider_of(x.rpartition(" ")[2]) for x in given.values()} - {None}
        if owners and owners != {key_variable_of(self._url)}:
            if not self._has_withheld:
                _log.warning(
                    "a client sent a provider's key, which is not passed on to another upstream. "
                    "Put the upstream's key in $TURNAX_UPSTREAM_KEY."
                )
            self._has_withheld = True
            return {}
        return given


def _provider_of(key: str) -> str | None:
    """The variable of the provider whose key this is, going by its form or by that variable."""
    for variable, form in _KEY_FORMS.items():
        if form.match(key) or (key and key == os.environ.get(variable, "").strip()):
            return variable
    return None


async def _whole(response: httpx2.Response, call: HttpRequest, keep: _Keep) -> Response:
    async with contextlib.aclosing(response):
        with _reaching(call):
            content = await response.aread()
    if response.is_success:
        await keep(content)
    else:  # a refusal may quote the key
        content = redacted(content.decode(errors="replace"), call.keys).encode()
    return Response(content, response.status_code, _headers(response))


async def _relay(response: httpx2.Response, call: HttpRequest, keep: _Keep) -> AsyncIterator[bytes]:
    """Whole lines, and the last only once the turn is kept: the client may go on at once."""
    content, sent = bytearray(), 0
    try:
        async with contextlib.aclosing(response):
            with _reaching(call):
                async for chunk in response.aiter_bytes():
                    content += chunk
                    lines = bytes(content[sent : content.rfind(b"\n") + 1])
                    if _LAST_EVENT.search(lines):
                        await keep(bytes(content))
                        keep = _forget
                    sent += len(lines)
                    yield lines
        await keep(bytes(content))
        yield bytes(content[sent:])
    except ApiError as error:
        yield b"\n" + event(call.api.error(error), "error").encode()


async def _forget(content: bytes) -> None:
    """Keeps nothing."""


def _body(call: HttpRequest, query: ChatRequest, content: bytes) -> Json:
    if query.stream:
        return call.api.join_events(json_object(x, call.keys) for x in _DATA.findall(content))
    return json_object(content, call.keys)


def _reply(call: HttpRequest, body: Json) -> Message:
    # A key may have come in pieces.
    return json_object(json.dumps(call.api.read_response(body)).encode(), call.keys)


def _headers(response: httpx2.Response) -> dict[str, str]:
    return {name: x for name, x in response.headers.items() if name.startswith(_RETURNED)}


@contextlib.contextmanager
def _reaching(call: HttpRequest) -> Iterator[None]:
    try:
        yield
    except httpx2.HTTPError as error:
        raise ApiError(
            502, f"the upstream failed: {redacted(describe(error), call.keys)}"
        ) from None
