"""Records the API calls of one episode as a tree of turns, and makes an `Episode` of them.

A request goes on from the latest turn whose whole history, reply included, it repeats. So a turn's
context is always its ancestors' tokens as they were sampled, and then what was new in its request.
"""

import dataclasses
import hashlib
import itertools
import json
import math
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from turnax.algos.policy.details import Details
from turnax.algos.trajectory import End
from turnax.envs.turns import split_reasoning
from turnax.experiments.data.conversations import Conversation, untrained
from turnax.experiments.models.template import Message
from turnax.experiments.serving.protocol import ApiError, ChatRequest, Json
from turnax.experiments.tasks.episode import PROMPT_TOO_LONG, Episode, EpisodeRow

KEY_START = "turnax-episode-"
# More repeats than the SDKs would send are a harness that wants another reply.
_UNMARKED_RETRIES = 2


class Tokens(NamedTuple):
    prompt: list[int]  # since the turn before
    sampled: list[int]
    logp: list[float]
    temperature: float
    details: Details | None = None  # as in a `GenerationRequest`


@dataclasses.dataclass(frozen=True, eq=False)
class Turn:
    parent: "Turn | None"
    messages: list[Message]  # since its parent
    reply: Message
    tools: list[Json]
    history: str  # a digest of all that, and of its ancestors
    tokens: Tokens | None  # an upstream shows none
    is_whole: bool = True  # false if the reply leaves out text that was sampled
    truncated: bool = False  # by a token limit
    out_of_room: bool = False  # by the limit on its context

    def path(self) -> list["Turn"]:
        turns = [self]
        while turns[-1].parent:
            turns.append(turns[-1].parent)
        return turns[::-1]

    def observation(self) -> tuple[str, ...]:
        """What the harness sent after the assistant's last message."""
        roles = "assistant", "system"
        latest = itertools.takewhile(lambda m: m["role"] not in roles, reversed(self.messages))
        return tuple(message["content"] for message in latest)

    def context(self) -> np.ndarray:
        """All the tokens up to its last."""
        return np.concatenate([x for t in self.path() if t.tokens for x in t.tokens[:2]]).astype(
            int
        )


@dataclasses.dataclass(eq=False, kw_only=True)
class Recorder:
    task: Any = None
    split: str | None = None
    is_evaluation: bool = False
    is_evolved: bool = False
    policy: str | None = None
    policy_version: str | None = None
    max_turns: int | None = None
    # A training run fixes how turns are sampled, whatever the requests ask for.
    temperature: float | None = None
    sampling_key: np.ndarray | None = None
    top_tokens: int = 0

    def __post_init__(self) -> None:
        self.id, self.key = secrets.token_hex(16), KEY_START + secrets.token_hex(16)
        # Apart from those, since a policy's shell may be able to read what its client was given.
        self.reward_id = secrets.token_hex(16)
        self.seed = secrets.randbits(64)  # where nothing else seeds its turns
        self.models: set[str] = set()  # that its requests named
        self.episode = Episode()
        self.limit: End | None = None  # that its latest request ran into
        self.max_tokens: int | None = None  # if that was the token limit
        self.bad_verdict: str | None = None  # why its report's `success` was refused
        self.began = time.time()
        self._turns: dict[int, Turn] = {}
        self._by_history: dict[str, Turn] = {}
        self._requests: dict[bytes, tuple[int, int]] = {}  # their places, and unmarked repeats
        self._places_given = 0

    @property
    def secrets(self) -> list[str]:
        return [self.key, self.id, self.reward_id]

    @property
    def turns(self) -> list[Turn]:
        """In the order in which they were asked for."""
        return [self._turns[number] for number in sorted(self._turns)]

    @property
    def had_no_room(self) -> str | None:
        """Its error, if the very first prompt was too long. That is not the agent's failure."""
        if self.limit != End.TOKEN_LIMIT or self._turns:
            return None
        return f"{PROMPT_TOO_LONG}rollout.max_tokens ({self.max_tokens})"

    def numbers(self, request: bytes, is_retry: bool | None, count: int = 1) -> range:
        """Gives a request's replies their places, which its retry keeps.

        `is_retry` is None if its client cannot say.
        """
        first, repeats = self._requests.get(request, (None, 0))
        repeats += is_retry is None
        if first is None or is_retry is False or repeats > _UNMARKED_RETRIES:
            first, repeats = self._places_given, 0
            self._places_given += count
        self._requests[request] = first, repeats
        places = range(first, first + count)
        self._check_room(*places)
        return places

    def find(self, query: ChatRequest) -> tuple[Turn | None, list[Message]]:
        """The turn that a request goes on from, and the messages after it."""
        known = list(histories(query.tools, query.messages))
        for i in reversed(range(len(known))):
            if turn := self._by_history.get(known[i]):
                return turn, query.messages[i + 1 :]
        return None, query.messages

    def add(self, number: int, turn: Turn) -> None:
        """A retry's turn replaces the first, unless the harness has gone on from that."""
        self._check_room(number)
        old, self.limit = self._turns.get(number), None
        if old and any(other.parent is old for other in self._turns.values()):
            return
        if old and self._by_history.get(old.history) is old:
            del self._by_history[old.history]
        self._turns[number] = turn
        if turn.is_whole:
            self._by_history[turn.history] = turn

    def with_rows(self) -> Episode:
        """The episode, with the turns so far. Each is trained in the first row that has it."""
        paths: dict[Turn | None, list[tuple[int, Turn]]] = {}  # by their last turn
        for number, turn in enumerate(self.turns):
            earlier = paths.pop(turn.parent, None) or [(-1, t) for t in turn.path()[:-1]]
            paths[turn] = [*earlier, (number, turn)]
        sizes = [(len(t.context()), len(t.tokens.sampled)) for t in self.turns if t.tokens]
        return dataclasses.replace(
            self.episode,
            rows=[_row(path) for path in paths.values()],
            states=self.episode.states or [turn.observation() for turn in self.turns],
            truncated_turns=sum(turn.truncated for turn in self.turns),
            out_of_room_turns=sum(turn.out_of_room for turn in self.turns),
            input_tokens=sum(whole - sampled for whole, sampled in sizes),
            output_tokens=sum(sampled for _, sampled in sizes),
        )

    def _check_room(self, *numbers: int) -> None:
        if self.episode.end is not None:
            raise ApiError(404, "this episode is over")
        if len({*self._turns, *numbers}) > (self.max_turns or math.inf):
            self.limit = End.TURN_LIMIT
            # Not 400, which some harnesses retry for minutes.
            raise ApiError(403, f"this episode has had its {self.max_turns} turns", "turn_limit")


def _row(path: Sequence[tuple[int, Turn]]) -> EpisodeRow:
    """Each turn has its number, or −1 if an earlier row trains it."""
    messages: list[Message] = []
    row = EpisodeRow(Conversation(messages, path[0][1].tools))
    for number, turn in path:
        messages += map(untrained, turn.messages)
        messages.append(turn.reply if number >= 0 else untrained(turn.reply))
        if tokens := turn.tokens:
            row.append(tokens.prompt)
            row.append(tokens.sampled, tokens.logp if number >= 0 else (), number, tokens.details)
    return row


def history_after(query: ChatRequest, reply: Message) -> str:
    return [*histories(query.tools, [*query.messages, reply])][-1]


def histories(tools: Sequence[Json], messages: Sequence[Message]) -> Iterator[str]:
    """A digest of the conversation up to each message. Ids and the order of keys do not count."""
    digest = hashlib.sha256(json.dumps(tools, sort_keys=True).encode())
    for message in messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        content = message["content"]
        if message["role"] == "assistant":  # most harnesses do not send the reasoning back
            content = split_reasoning(content, may_be_opened=False)[1]
        digest.update(json.dumps([message["role"], content, calls], sort_keys=True).encode())
        yield digest.hexdigest()
