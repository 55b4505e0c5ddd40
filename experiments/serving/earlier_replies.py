"""The conversations that a request's `previous_response_id` can go on from."""

import collections
import dataclasses
import weakref

from turnax.experiments.data.messages import order_results
from turnax.experiments.models.template import Message
from turnax.experiments.serving.protocol import ApiError, ChatRequest
from turnax.experiments.serving.recorder import Recorder

_MOST_OUTSIDE = 4096  # replies outside any episode. An episode's are kept for as long as it is

_ById = collections.OrderedDict[str, list[Message]]


class UnknownReply(ApiError):
    def __init__(self) -> None:
        message = "previous_response_id: no such response is kept"
        super().__init__(400, message, "previous_response_not_found")


class EarlierReplies:
    """An episode can name only its own replies."""

    def __init__(self) -> None:
        self._outside = _ById()
        self._by_episode = weakref.WeakKeyDictionary[Recorder, _ById]()

    def completed(self, query: ChatRequest, episode: Recorder | None) -> ChatRequest:
        """Returns the request with its instructions and any earlier conversation as messages."""
        kept = self._of(episode)
        if query.previous_id is not None and query.previous_id not in kept:
            raise UnknownReply
        system = [{"role": "system", "content": query.instructions}] if query.instructions else []
        messages = [*system, *kept.get(query.previous_id or "", []), *query.messages]
        order_results(messages)
        return dataclasses.replace(query, messages=messages)

    def keep(self, query: ChatRequest, episode: Recorder | None, reply: Message) -> None:
        """Takes a completed request, and its reply."""
        if query.reply_id:
            inherited = query.messages[1:] if query.instructions else query.messages
            self._of(episode)[query.reply_id] = [*inherited, reply]
        if len(self._outside) > _MOST_OUTSIDE:
            self._outside.popitem(last=False)

    def _of(self, episode: Recorder | None) -> _ById:
        return self._outside if episode is None else self._by_episode.setdefault(episode, _ById())
