"""The server's routes, and who is let in to each."""

import asyncio
import dataclasses
import functools
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from turnax.experiments.core.addresses import is_loopback
from turnax.experiments.core.errors import UserError, describe
from turnax.experiments.core.redaction import SHORTEST_KEY, is_words, redacted
from turnax.experiments.data.fields import BadField
from turnax.experiments.serving import anthropic_api, openai_api, responses_api
from turnax.experiments.serving.episodes import NO_EPISODE, BadVerdict, OpenEpisodes, read_report
from turnax.experiments.serving.http import Backend, HttpRequest, json_object, json_response
from turnax.experiments.serving.protocol import Api, ApiError, Json
from turnax.experiments.serving.recorder import KEY_START, Recorder

MOST_BYTES = 8_000_000  # in a request

_log = logging.getLogger(__name__)
_Handler = Callable[[Request], Awaitable[Response]]


@dataclasses.dataclass
class Server:
    backend: Backend
    episodes: OpenEpisodes
    model: str
    key: str | None = dataclasses.field(repr=False)
    other_keys: list[str] = dataclasses.field(default_factory=list, repr=False)
    # Makes an episode for a task. A training run has none: it alone opens episodes.
    new_episode: Callable[[Any], Recorder] | None = None

    def app(self) -> Starlette:
        routes = [
            Route("/health", self._health),
            Route("/episodes", self._guarded(self._open), methods=["POST"]),
            Route("/rewards/{id}", self._guarded(self._reward), methods=["POST"]),
        ]
        handlers: list[tuple[str, _Handler, str]] = [
            ("chat/completions", functools.partial(self._answer, self.backend.answer), "POST"),
            ("responses", functools.partial(self._answer, self.backend.answer), "POST"),
            ("messages", functools.partial(self._answer, self.backend.answer), "POST"),
            (
                "messages/count_tokens",
                functools.partial(self._answer, self.backend.count_tokens),
                "POST",
            ),
            ("models", self._models, "GET"),
        ]
        # Anthropic's SDK adds a /v1 of its own, and one base URL should suit both.
        for start in ("/v1", "/v1/v1", "/episodes/{id}/v1", "/episodes/{id}/v1/v1"):
            routes += [
                Route(f"{start}/{route}", self._guarded(handler), methods=[method])
                for route, handler, method in handlers
            ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _no_route})

    def keys(self, *more: str) -> list[str]:
        """What must not be kept or shown."""
        return [key for key in (self.key, *self.other_keys, *more) if key]

    async def _health(self, request: Request) -> Response:
        return json_response({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        self._admit(request)
        model = {"id": self.model, "object": "model", "created": 0, "owned_by": "turnax"}
        return json_response({"object": "list", "data": [model]})

    async def _open(self, request: Request) -> Response:
        if self._admit(request) or self.new_episode is None:
            raise ApiError(403, "an episode cannot open another")
        body = json_object(await _body(request) or b"{}", self.keys(*_given_keys(request)))
        if unknown := sorted(body.keys() - {"task"}):
            raise BadField(unknown[0][:40], "unknown key. Only task may be given")
        self.episodes.add(recorder := self.new_episode(body.get("task")))
        return json_response(episode_urls(str(request.base_url), recorder))

    async def _reward(self, request: Request) -> Response:
        """Its URL is its credential."""
        self._refuse_web_pages(request)
        reward_id = request.path_params["id"]
        keys = self.keys(*self.episodes.secrets_of(reward_id), *_given_keys(request))
        try:
            report = read_report(json_object(await _body(request), keys))
        except BadVerdict as error:
            self.episodes.note_bad_verdict(reward_id, error)
            raise
        await self.episodes.report(reward_id, report)
        return json_response({"status": "recorded"})

    async def _answer(self, answer: Callable[[HttpRequest], Any], request: Request) -> Response:
        recorder = self._admit(request)
        route = request.url.path.rpartition("/v1")[2] + f"?{request.url.query}".rstrip("?")
        own, given = self.keys(*(recorder.secrets if recorder else ())), _given_keys(request)
        # A client may send a placeholder for a key, and the same words may occur in its prompt.
        withheld = own + [key for key in given if len(key) >= SHORTEST_KEY and not is_words(key)]
        body = await _body(request)
        call = HttpRequest(
            _api(request), route, request.headers, body, own + given, withheld, recorder
        )
        # A turn that nobody waits for is neither finished nor recorded.
        answering = asyncio.ensure_future(answer(call))
        leaving = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not answering.done():
                raise ClientDisconnect
            response: Response = answering.result()
            return response
        finally:
            answering.cancel()
            leaving.cancel()

    def _admit(self, request: Request) -> Recorder | None:
        """The episode that a request names, by its URL or by its key, once it is let in."""
        self._refuse_web_pages(request)
        given, named = _given_keys(request), request.path_params.get("id")
        own = next((key for key in given if key.startswith(KEY_START)), None)
        recorder = self.episodes.find(named, own)
        if (named or own) and recorder is None:
            raise ApiError(404, NO_EPISODE)
        right = [key for key in (self.key, recorder and recorder.key) if isinstance(key, str)]
        if self.key and not any(_same(key, other) for key in given for other in right):
            raise ApiError(401, "the key is missing or wrong", "invalid_api_key")
        if own and own not in right:
            raise ApiError(403, "that key is another episode's")
        if recorder is None and self.new_episode is None:
            raise ApiError(403, "a training run answers only an episode's base URL or key")
        return recorder

    def _refuse_web_pages(self, request: Request) -> None:
        """One could reach a loopback port through the user's browser."""
        is_local = "origin" not in request.headers and is_loopback(request.url.hostname or "")
        if self.key is None and not is_local:
            raise ApiError(403, "a server with no key answers only programs on its machine")

    def _guarded(self, handler: _Handler) -> _Handler:
        async def guarded(request: Request) -> Response:
            try:
                return await handler(request)
            except ApiError as error:
                refusal = error
            except BadField as error:
                refusal = ApiError(400, str(error))
            except ClientDisconnect:
                refusal = ApiError(400, "the client has left")
            except Exception as error:
                why = str(error) if isinstance(error, UserError) else describe(error)
                refusal = ApiError(500, redacted(why, self.keys(*_given_keys(request))))
                _log.error("a request failed: %s", refusal)
            return json_response(_api(request).error(refusal), refusal.status)

        return guarded


def episode_urls(server: str, recorder: Recorder) -> Json:
    """What a harness needs to play an episode."""
    return {
        "base_url": f"{server.rstrip('/')}/episodes/{recorder.id}/v1",
        "api_key": recorder.key,
        "reward_url": f"{server.rstrip('/')}/rewards/{recorder.reward_id}",
        "task": recorder.task,
    }


def _api(request: Request) -> Api:
    if request.url.path.endswith("/v1/responses"):
        return responses_api
    return anthropic_api if "/v1/messages" in request.url.path else openai_api


def _given_keys(request: Request) -> list[str]:
    bearer = request.headers.get("authorization", "").rpartition(" ")[2]
    return [key for key in (bearer, request.headers.get("x-api-key")) if key]


def _same(given: str, right: str) -> bool:
    return secrets.compare_digest(given.encode(), right.encode())


async def _body(request: Request) -> bytes:
    too_large = ApiError(413, f"a request may have at most {MOST_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BYTES:
            raise too_large
    return bytes(body)


def _no_route(request: Request, error: Any) -> Response:
    routes = "POST /v1/chat/completions, /v1/responses, /v1/messages and /episodes"
    refusal = ApiError(error.status_code, f"{error.detail}. This server has {routes}.")
    return json_response(_api(request).error(refusal), refusal.status)
