"""The server's backend that answers with the policy's own samples."""

import asyncio
import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from starlette.responses import Response, StreamingResponse

from turnax.algos.policy.details import ROUTES, Details, last_entries
from turnax.algos.trajectory import End
from turnax.experiments.core import seeding
from turnax.experiments.core.errors import UserError
from turnax.experiments.data.fields import BadField
from turnax.experiments.inference.async_engine import AsyncEngine, AsyncRequest, EngineStoppedError
from turnax.experiments.models.chat import Chat
from turnax.experiments.models.template import Message, calls_as_text
from turnax.experiments.serving import replies
from turnax.experiments.serving.earlier_replies import EarlierReplies
from turnax.experiments.serving.http import HttpRequest, json_response
from turnax.experiments.serving.protocol import (
    MOST_TOP_LOGPROBS,
    SAMPLING,
    ApiError,
    ChatReply,
    ChatRequest,
)
from turnax.experiments.serving.recorder import Recorder, Tokens, Turn, history_after
from turnax.experiments.serving.streaming import OnText, stream_events

_log = logging.getLogger(__name__)
_LONGEST_TOKEN = 64  # characters, on average. A prompt that would need longer ones is not read


class _Prompt(NamedTuple):
    query: ChatRequest
    parent: Turn | None
    new_messages: list[Message]
    context: np.ndarray
    known: int  # of its tokens, which its parent has
    forced: list[int]  # its last tokens, which begin a tool call for the policy and are not trained

    def text_with(self, sampled: list[int], chat: Chat) -> str:
        """Returns the text of the whole turn, given its sampled tokens."""
        before_turn = self.context[: len(self.context) - len(self.forced)]
        return chat.decode([*self.forced, *sampled], before_turn)


class PolicyBackend:
    def __init__(self, engine: AsyncEngine) -> None:
        self._engine, self._chat = engine, engine.model.chat
        added = self._chat.tokenizer.get_added_tokens_decoder().values()
        longest_added = max((len(token.content) for token in added), default=0)
        self._most_characters = _LONGEST_TOKEN * engine.max_tokens + longest_added
        self._overridden: set[str] = set()
        self._has_noted_limit = False
        self._earlier = EarlierReplies()

    async def answer(self, call: HttpRequest) -> Response:
        query = self._earlier.completed(call.api.read_request(call.json()), call.recorder)
        recorder = call.recorder or Recorder()
        if query.messages[-1]["role"] == "assistant":
            raise BadField(
                "messages", "the last is the assistant's, and a turn cannot be begun for it"
            )
        self._check_fields(query, in_a_run=recorder.temperature is not None)
        numbers = recorder.numbers(call.digest, call.is_retry, query.choices)
        recorder.models.add(query.model[:200])
        prompt = self._prompt(query, recorder)

        async def generate(on_text: OnText | None = None) -> list[ChatReply]:
            generations = [
                self._generation(
                    prompt, recorder, number, on_text and functools.partial(on_text, i)
                )
                for i, number in enumerate(numbers)
            ]
            await self._sample(generations)
            pairs = zip(numbers, generations, strict=True)
            made = [self._record(prompt, recorder, *pair) for pair in pairs]
            self._earlier.keep(query, call.recorder, made[0].message)
            return made

        if not query.stream:
            return json_response(call.api.response(query, await generate()))
        events = stream_events(call.api, query, len(prompt.context), generate)
        return StreamingResponse(events, media_type="text/event-stream")

    async def count_tokens(self, call: HttpRequest) -> Response:
        query = call.api.read_request(call.json())
        ids = await asyncio.to_thread(self._encode, query)
        return json_response({"input_tokens": len(ids)})

    def release(self, recorder: Recorder) -> None:
        self._engine.release(recorder)

    async def close(self) -> None:
        """The engine is its owner's to stop."""

    def _prompt(self, query: ChatRequest, recorder: Recorder) -> _Prompt:
        parent, new_messages = recorder.find(query)
        before = parent.context() if parent else np.zeros(0, np.int32)
        context = self._context(before, new_messages, query)
        forced: list[int] = []
        if query.must_call and len(context) < self._engine.max_tokens:
            forced = self._chat.call_start(query.must_call, query.tools, query.messages)
        context = np.append(context, forced).astype(np.int32)
        if len(context) >= self._engine.max_tokens:
            recorder.limit, recorder.max_tokens = End.TOKEN_LIMIT, self._engine.max_tokens
            raise self._overflow(len(context))
        return _Prompt(query, parent, new_messages, context, len(before), forced)

    async def _sample(self, generations: list[AsyncRequest]) -> None:
        """They are cancelled if the client leaves."""
        for generation in generations:
            self._engine.submit(generation)
        try:
            await asyncio.gather(*(asyncio.wrap_future(own.done) for own in generations))
        except EngineStoppedError:
            raise ApiError(503, "the policy has stopped sampling") from None

    def _record(
        self, prompt: _Prompt, recorder: Recorder, number: int, generation: AsyncRequest
    ) -> ChatReply:
        """Adds a finished turn to its episode, and makes its reply."""
        query, context, sampled = prompt.query, prompt.context, generation.tokens
        text, stop = replies.cut_at_stop(prompt.text_with(sampled, self._chat), query.stop)
        message, has_all_calls = replies.as_message(text, query)
        truncated = not stop and not self._chat.ends_turn(sampled)
        if truncated and recorder.temperature is not None:
            self._note_harness_limit(query, len(sampled))

        read = context[prompt.known :].tolist()
        details = _for_training(generation.details, recorder.top_tokens, len(read) + len(sampled))
        turn = Turn(
            parent=prompt.parent,
            messages=prompt.new_messages,
            reply=message,
            tools=query.tools,
            history=history_after(query, message),
            tokens=Tokens(read, sampled, generation.logp, generation.temperature, details),
            is_whole=has_all_calls and not stop,
            truncated=truncated,
            out_of_room=truncated and len(context) + len(sampled) >= self._engine.max_tokens,
        )
        recorder.add(number, turn)
        top = query.top_logprobs
        logprobs = [] if top is None else replies.logprobs(self._chat, generation, top)
        return ChatReply(message, len(context), len(sampled), truncated, stop, logprobs)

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
        prompt: _Prompt,
        recorder: Recorder,
        number: int,
        on_text: Callable[[str], None] | None,
    ) -> AsyncRequest:
        engine, chat = self._engine, self._chat
        query, context = prompt.query, prompt.context

        def should_stop(tokens: list[int]) -> bool:
            is_spent = len(tokens) == query.reasoning_tokens
            text = prompt.text_with(tokens, chat) if on_text or query.stop or is_spent else ""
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
        # Each number of likeliest tokens is a program to compile, so requests all get the most.
        about["top_tokens"] = max(
            recorder.top_tokens, MOST_TOP_LOGPROBS if query.top_logprobs else 0
        )
        about["with_routes"] = recorder.temperature is not None and not recorder.is_evaluation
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


def _for_training(details: Details, top_tokens: int, tokens: int) -> Details:
    """Keeps what describes a turn's new tokens, less the likeliest that only its client wanted."""
    kept = {name: x if name == ROUTES else x[:, :top_tokens] for name, x in details.items()}
    return last_entries({name: x for name, x in kept.items() if x.size}, tokens)
