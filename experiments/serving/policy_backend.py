"""The server's backend that answers with the policy's own samples."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any

import numpy as np
from starlette.responses import Response, StreamingResponse

from turnax.algos.policy.details import last_entries
from turnax.algos.trajectory import End
from turnax.experiments.core import seeding
from turnax.experiments.core.errors import UserError
from turnax.experiments.data.fields import BadField
from turnax.experiments.inference.async_engine import AsyncEngine, AsyncRequest, EngineStoppedError
from turnax.experiments.models.template import Message, calls_as_text
from turnax.experiments.serving import replies
from turnax.experiments.serving.http import HttpRequest, json_response
from turnax.experiments.serving.protocol import SAMPLING, ApiError, ChatReply, ChatRequest, event
from turnax.experiments.serving.recorder import Recorder, Tokens, Turn, history_after

_log = logging.getLogger(__name__)
_LONGEST_TOKEN = 64  # characters, on average. A prompt that would need longer ones is not read


class PolicyBackend:
    def __init__(self, engine: AsyncEngine) -> None:
        self._engine, self._chat = engine, engine.model.chat
        added = self._chat.tokenizer.get_added_tokens_decoder().values()
        longest_added = max((len(token.content) for token in added), default=0)
        self._most_characters = _LONGEST_TOKEN * engine.max_tokens + longest_added
        self._overridden: set[str] = set()
        self._has_noted_limit = False

    async def answer(self, call: HttpRequest) -> Response:
        query, recorder = call.api.read_request(call.json()), call.recorder or Recorder()
        if query.messages[-1]["role"] == "assistant":
            raise BadField(
                "messages", "the last is the assistant's, and a turn cannot be begun for it"
            )
        self._check_fields(query, in_a_run=recorder.temperature is not None)
        number = recorder.number(call.digest, call.is_retry)
        recorder.models.add(query.model[:200])
        parent, new_messages = recorder.find(query)
        before = parent.context() if parent else np.zeros(0, np.int32)
        context = self._context(before, new_messages, query)
        if len(context) >= self._engine.max_tokens:
            recorder.limit, recorder.max_tokens = End.TOKEN_LIMIT, self._engine.max_tokens
            raise self._overflow(len(context))

        async def generate(on_text: Callable[[str], None] | None = None) -> ChatReply:
            generation = self._generation(context, query, recorder, number, on_text)
            self._engine.submit(generation)
            try:
                await asyncio.wrap_future(generation.done)  # cancelled if the client leaves
            except EngineStoppedError:
                raise ApiError(503, "the policy has stopped sampling") from None
            text, stop = replies.cut_at_stop(
                self._chat.decode(generation.tokens, context), query.stop
            )
            message, has_all_calls = replies.as_message(text, query)
            sampled, logp = generation.tokens, generation.logp
            prompt = context[len(before) :].tolist()
            details = last_entries(generation.details, len(prompt) + len(sampled))
            tokens = Tokens(prompt, sampled, logp, generation.temperature, details)
            truncated = not stop and not self._chat.ends_turn(generation.tokens)
            if truncated and recorder.temperature is not None:
                self._note_harness_limit(query, len(sampled))
            texts = new_messages, message, query.tools, history_after(query, message)
            is_whole = has_all_calls and not stop
            out_of_room = truncated and len(context) + len(sampled) >= self._engine.max_tokens
            recorder.add(number, Turn(parent, *texts, tokens, is_whole, truncated, out_of_room))
            return ChatReply(message, len(context), len(sampled), truncated, stop)

        if not query.stream:
            return json_response(call.api.response(query, await generate()))
        events = _events(call, query, len(context), generate)
        return StreamingResponse(events, media_type="text/event-stream")

    async def count_tokens(self, call: HttpRequest) -> Response:
        query = call.api.read_request(call.json())
        ids = await asyncio.to_thread(self._encode, query)
        return json_response({"input_tokens": len(ids)})

    def release(self, recorder: Recorder) -> None:
        self._engine.release(recorder)

    async def close(self) -> None:
        """The engine is its owner's to stop."""

    def _check_fields(self, query: ChatRequest, in_a_run: bool) -> None:
        """A run decides how its turns are sampled, since it must know their log-probs."""
        for field in query.unsupported:
            if not (in_a_run and field in SAMPLING):
                raise BadField(field, "this server cannot honour it. Leave it out of the request")
            if field not in self._overridden:
                _log.warning("the harness sets %s, but the run decides how to sample", field)
                self._overridden.add(field)

    def _note_harness_limit(self, query: ChatRequest, size: int) -> None:
        """No key of the run's would give more room to a turn that its request cut short."""
        is_its_own = size == query.max_tokens and size < self._engine.turn_tokens
        if is_its_own and not self._has_noted_limit:
            self._has_noted_limit = True
            _log.warning("warning: the harness's own max_tokens (%d) cut a turn short", size)

    def _context(
        self, before: np.ndarray, new_messages: list[Message], query: ChatRequest
    ) -> np.ndarray:
        room = self._engine.max_tokens - len(before)
        size = sum(len(calls_as_text(message)) for message in new_messages) + len(str(query.tools))
        if size > self._most_characters or len(new_messages) > room + 1:
            return np.zeros(max(size // _LONGEST_TOKEN, self._engine.max_tokens), np.int32)
        done = len(query.messages) - len(new_messages)
        new = self._encode(query, room, done, int(before[-1]) if done else None)
        return np.append(before, new).astype(np.int32)

    def _encode(
        self, query: ChatRequest, most: int | None = None, done: int = 0, last: int | None = None
    ) -> list[int]:
        try:
            return self._chat.prompt(query.messages, query.tools, most, done, last)
        except UserError as error:  # the template refuses these messages
            raise BadField("messages", str(error)) from None

    def _generation(
        self,
        context: np.ndarray,
        query: ChatRequest,
        recorder: Recorder,
        number: int,
        on_text: Callable[[str], None] | None,
    ) -> AsyncRequest:
        engine, chat = self._engine, self._chat

        def should_stop(tokens: list[int]) -> bool:
            is_spent = len(tokens) == query.reasoning_tokens
            text = chat.decode(tokens, context) if on_text or query.stop or is_spent else ""
            if on_text:
                on_text(text)
            if is_spent and replies.is_reasoning(text):
                return True
            return replies.cut_at_stop(text, query.stop)[1] is not None

        def shared() -> int:
            try:
                return len(chat.shared_start(query.messages[:-1], query.tools))
            except UserError:
                return 0

        key = recorder.sampling_key
        if key is None:
            seed = recorder.seed if query.seed is None else query.seed % 2**64
            key = seeding.generator(seed).integers(2**32, size=2, dtype=np.uint32)
        temperature = next(x for x in (recorder.temperature, query.temperature, 1) if x is not None)
        room = min(engine.turn_tokens, engine.max_tokens - len(context))
        room = min(query.max_tokens or room, room)
        temperature = temperature if temperature > 1e-5 else 0.0  # or logits would overflow
        about: dict[str, Any] = {"owner": recorder, "context": context, "shared": shared}
        about["top_tokens"] = recorder.top_tokens
        return AsyncRequest(room, temperature, should_stop, key=key, turn=number, **about)

    def _overflow(self, tokens: int) -> ApiError:
        """Clients know an overflow by one or the other of these phrases."""
        most = self._engine.max_tokens
        return ApiError(
            400,
            f"This model's maximum context length is {most} tokens, its reply included, and the "
            f"prompt is too long: {tokens} tokens or more.",
            "context_length_exceeded",
        )


async def _events(
    call: HttpRequest,
    query: ChatRequest,
    input_tokens: int,
    generate: Callable[..., Coroutine[None, None, ChatReply]],
) -> AsyncIterator[str]:
    loop, stream, sent = asyncio.get_running_loop(), call.api.stream(query), [0, 0]

    def news(*so_far: str) -> Iterator[str]:
        for i, (text, send) in enumerate(zip(so_far, (stream.reasoning, stream.text), strict=True)):
            if piece := text[sent[i] :]:
                sent[i] = len(text)
                yield send(piece)

    texts: asyncio.Queue[str | None] = asyncio.Queue()
    generating = loop.create_task(
        generate(lambda x: loop.call_soon_threadsafe(texts.put_nowait, x))
    )
    generating.add_done_callback(lambda _: texts.put_nowait(None))
    try:
        yield stream.start(input_tokens)
        while (text := await texts.get()) is not None:
            if events := "".join(news(*replies.settled(text, query))):
                yield events
        reply = generating.result()
        yield "".join(news(reply.reasoning, reply.content)) + stream.end(reply)
    except ApiError as error:
        yield event(call.api.error(error), "error")
    finally:
        generating.cancel()
