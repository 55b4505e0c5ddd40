"""Sends a policy's replies as events, while they are being sampled."""

import asyncio
import collections
from collections.abc import AsyncIterator, Callable, Coroutine

from turnax.experiments.serving import replies
from turnax.experiments.serving.protocol import Api, ApiError, ChatReply, ChatRequest, event

OnText = Callable[[int, str], None]  # is told a choice's text so far, from any thread


async def stream_events(
    api: Api,
    query: ChatRequest,
    input_tokens: int,
    generate: Callable[[OnText], Coroutine[None, None, list[ChatReply]]],
) -> AsyncIterator[str]:
    loop, stream = asyncio.get_running_loop(), api.stream(query)
    sent = collections.Counter[tuple[int, str]]()  # characters, of each choice's two texts
    texts: asyncio.Queue[tuple[int, str] | None] = asyncio.Queue()

    def on_text(choice: int, text: str) -> None:
        loop.call_soon_threadsafe(texts.put_nowait, (choice, text))

    def news(choice: int, reasoning: str, content: str) -> str:
        events = ""
        for send, text in [(stream.reasoning, reasoning), (stream.text, content)]:
            if piece := text[sent[choice, send.__name__] :]:
                sent[choice, send.__name__] = len(text)
                events += send(piece, choice)
        return events

    generating = loop.create_task(generate(on_text))
    generating.add_done_callback(lambda _: texts.put_nowait(None))
    try:
        yield stream.start(input_tokens)
        while (so_far := await texts.get()) is not None:
            choice, text = so_far
            if events := news(choice, *replies.settled(text, query)):
                yield events
        whole = generating.result()
        rests = [news(choice, x.reasoning, x.content) for choice, x in enumerate(whole)]
        yield "".join(rests) + stream.end(whole)
    except ApiError as error:
        yield event(api.error(error), "error")
    finally:
        generating.cancel()
