"""The policy as the one who answers requests."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator

import numpy as np
from starlette.responses import Response, StreamingResponse

from turnax.algos.trajectory import End, Host
from turnax.experiments import seeding
from turnax.experiments.data.fields import BadField
from turnax.experiments.errors import UserError
from turnax.experiments.models.template import Message, calls_as_text
from turnax.experiments.serving import replies
from turnax.experiments.serving.calls import Call, json_response
from turnax.experiments.serving.exchange import SAMPLING, ApiError, Query, Reply, event
from turnax.experiments.serving.recording import Recording, Tokens, Turn, history_after
from turnax.experiments.serving.sampler import Job, Sampler

_log = logging.getLogger(__name__)
_LONGEST_TOKEN = 64  # characters, on average. A prompt that would need longer ones is not read


class Policy:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._chat = sampler, sampler.model.chat
        added = self._chat.tokenizer.get_added_tokens_decoder().values()
        longest_added = max((len(token.content) for token in added), default=0)
        self._most_characters = _LONGEST_TOKEN * sampler.max_tokens + longest_added
        self._overridden: set[str] = set()

    async def answer(self, call: Call) -> Response:
        query, recording = call.api.read_query(call.json()), call.recording or Recording()
        if query.messages[-1]["role"] == "assistant":
            raise BadField(
                "messages", "the last is the assistant's, and a turn cannot be begun for it"
            )
        self._check_fields(query, in_a_run=recording.temperature is not None)
        number = recording.number(call.digest, call.is_retry)
        recording.models.add(query.model[:200])
        parent, unread = recording.find(query)
        before = parent.context() if parent else np.zeros(0, np.int32)
        context = self._context(before, unread, query)
        if len(context) >= self._sampler.max_tokens:
            recording.limit, recording.max_tokens = End.TOKEN_LIMIT, self._sampler.max_tokens
            raise self._overflow(len(context))

        async def speak(heard: Callable[[str], None] | None = None) -> Reply:
            job = self._job(context, query, recording, number, heard)
            self._sampler.submit(job)
            await asyncio.wrap_future(job.done)  # which is cancelled if the client leaves
            text, stop = replies.cut_at_stop(self._chat.decode(job.tokens), query.stop)
            message, has_all_calls = replies.as_message(text, query)
            said, logp = np.array(job.tokens, np.int32), np.array(job.logp, np.float32)
            tokens, history = (
                Tokens(context[len(before) :], said, logp, job.temperature),
                history_after(query, message),
            )
            was_cut = not stop and job.tokens[-1] not in self._chat.stop_ids
            is_whole = has_all_calls and not stop
            turn = Turn(parent, unread, message, query.tools, history, tokens, is_whole, was_cut)
            recording.add(number, turn)
            return Reply(message, len(context), len(said), was_cut, stop)

        if not query.stream:
            return json_response(call.api.response(query, await speak()))
        events = _events(call, query, len(context), speak)
        return StreamingResponse(events, media_type="text/event-stream")

    async def count_tokens(self, call: Call) -> Response:
        query = call.api.read_query(call.json())
        ids = await asyncio.to_thread(self._encode, None, query.messages, query, np.inf)
        return json_response({"input_tokens": len(ids)})

    def release(self, recording: Recording) -> None:
        self._sampler.release(recording)

    async def close(self) -> None:
        """The sampler is its owner's to stop."""

    def _check_fields(self, query: Query, in_a_run: bool) -> None:
        """A run decides how its turns are sampled, since it must know their log-probs."""
        for field in query.unsupported:
            if not (in_a_run and field in SAMPLING):
                raise BadField(field, "this server cannot honour it. Leave it out of the request")
            if field not in self._overridden:
                _log.warning("the harness sets %s, but the run decides how to sample", field)
                self._overridden.add(field)

    def _context(self, before: Host, unread: list[Message], query: Query) -> Host:
        room = self._sampler.max_tokens - len(before)
        size = sum(len(calls_as_text(message)) for message in unread) + len(str(query.tools))
        if size > self._most_characters or len(unread) > room + 1:
            return np.zeros(max(size // _LONGEST_TOKEN, self._sampler.max_tokens), np.int32)
        new = self._encode(int(before[-1]) if len(before) else None, unread, query, room)
        return np.append(before, new).astype(np.int32)

    def _encode(
        self, last: int | None, messages: list[Message], query: Query, most: float
    ) -> list[int]:
        ids: list[int] = []
        ending = {"role": "assistant", "content": ""}
        try:
            for read, said in self._chat.exchanges([*messages, ending], query.tools, last):
                ids += read + said
                if len(ids) - len(said) >= most:
                    break
        except UserError as error:  # the template refuses these messages
            raise BadField("messages", str(error)) from None
        return ids[: -len(said)]

    def _job(
        self,
        context: Host,
        query: Query,
        recording: Recording,
        number: int,
        heard: Callable[[str], None] | None,
    ) -> Job:
        sampler, chat = self._sampler, self._chat

        def stops_after(tokens: list[int]) -> bool:
            is_spent = len(tokens) == query.reasoning_tokens
            text = chat.decode(tokens) if heard or query.stop or is_spent else ""
            if heard:
                heard(text)
            if tokens[-1] in chat.stop_ids or (is_spent and replies.is_reasoning(text)):
                return True
            return replies.cut_at_stop(text, query.stop)[1] is not None

        def shared() -> int:
            try:
                return len(chat.shared_start(query.messages[:-1], query.tools))
            except UserError:
                return 0

        key = recording.sampling_key
        if key is None:
            seed = recording.luck if query.seed is None else query.seed % 2**64
            key = seeding.generator(seed).integers(2**32, size=2, dtype=np.uint32)
        temperature = next(
            x for x in (recording.temperature, query.temperature, 1) if x is not None
        )
        room = min(sampler.turn_tokens, sampler.max_tokens - len(context))
        room = min(query.max_tokens or room, room)
        temperature = temperature if temperature > 1e-5 else 0.0  # or logits would overflow
        return Job(recording, context, shared, room, temperature, key, number, stops_after)

    def _overflow(self, tokens: int) -> ApiError:
        """Clients know an overflow by one or the other of these phrases."""
        most = self._sampler.max_tokens
        return ApiError(
            400,
            f"This model's maximum context length is {most} tokens, its reply included, and the "
            f"prompt is too long: {tokens} tokens or more.",
            "context_length_exceeded",
        )


async def _events(
    call: Call, query: Query, input_tokens: int, speak: Callable[..., Coroutine[None, None, Reply]]
) -> AsyncIterator[str]:
    loop, stream, sent = asyncio.get_running_loop(), call.api.stream(query), [0, 0]

    def news(*so_far: str) -> Iterator[str]:
        for i, (text, send) in enumerate(zip(so_far, (stream.reasoning, stream.text), strict=True)):
            if piece := text[sent[i] :]:
                sent[i] = len(text)
                yield send(piece)

    texts: asyncio.Queue[str | None] = asyncio.Queue()
    speaking = loop.create_task(speak(lambda x: loop.call_soon_threadsafe(texts.put_nowait, x)))
    speaking.add_done_callback(lambda _: texts.put_nowait(None))
    try:
        yield stream.start(input_tokens)
        while (text := await texts.get()) is not None:
            if events := "".join(news(*replies.settled(text, query))):
                yield events
        reply = speaking.result()
        yield "".join(news(reply.reasoning, reply.content)) + stream.end(reply)
    except ApiError as error:
        yield event(call.api.error(error), "error")
    finally:
        speaking.cancel()
