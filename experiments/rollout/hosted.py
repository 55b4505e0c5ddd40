"""Hosted rollouts: any gymnasium text environment, with the KV cache kept across turns.

An episode's tool starts as its turn ends, while others go on decoding. Results are collected at
points that depend on token counts alone and never on the clock, so a seed gives the same batches.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Host, Trajectory
from turnax.experiments.devices import Devices
from turnax.experiments.rollout.dialogue import Dialogue
from turnax.experiments.rollout.engine import Engine, draw_noise
from turnax.experiments.rollout.episode import Episode, to_trajectory
from turnax.experiments.rollout.played import report_problems
from turnax.experiments.rollout.request import Request, Start
from turnax.experiments.rollout.seats import Seat

# Replies are read once this many episodes wait for each that is still speaking. Waiting for all
# would spend whole passes on a few long turns.
_WAITING_PER_SPEAKER = 3


class HostedRollouts:
    def __init__(self, dialogue: Dialogue, parallel: int, threads: bool, devices: Devices) -> None:
        self.dialogue, self._threads = dialogue, threads
        self.engine = Engine(
            dialogue.model.arch, dialogue.prefix, parallel, dialogue.limits.max_tokens, devices
        )
        self._seats: dict[int, Seat] = {}

    def __call__(self, variables: Variables, request: Request) -> Trajectory:
        return to_trajectory(self.dialogue, self.episodes(variables, request, request.starts()))

    def episodes(
        self, variables: Variables, request: Request, starts: Sequence[Start]
    ) -> list[Episode]:
        """Plays the request, with each group from its own start."""
        self.engine.open(variables)
        episodes = _Batch(self, request, starts).play()
        self.engine.close()
        if not request.may_all_fail:
            report_problems(episodes, self.dialogue.env.name, request.is_evaluation)
        return episodes

    def seat(self, row: int) -> Seat:
        if row not in self._seats:
            self._seats[row] = Seat(self.dialogue.env, self.dialogue.step_timeout, self._threads)
        return self._seats[row]

    def close(self) -> None:
        for wait in [self._seats.popitem()[1].close() for _ in range(len(self._seats))]:
            wait()


@dataclasses.dataclass
class _Turn:
    episode: Episode
    noise: Host
    unread: Sequence[int]
    tokens: list[int] = dataclasses.field(default_factory=list)
    logp: list[float] = dataclasses.field(default_factory=list)


class _Batch:
    """A request in progress. Each row of the engine is free, speaking, or waiting for its tool."""

    def __init__(self, rollouts: HostedRollouts, request: Request, starts: Sequence[Start]) -> None:
        self._dialogue, self._engine, self._seat = rollouts.dialogue, rollouts.engine, rollouts.seat
        self._starts, self._request = starts, request
        self._keys = request.keys().reshape(-1, 2)
        # A group starts together on one device, where its members can share their tokens.
        size = self._engine.rows_per_device
        groups = np.arange(len(self._keys)).reshape(len(starts), -1).tolist()
        self._queue = collections.deque(
            group[i : i + size] for group in groups for i in range(0, len(group), size)
        )
        self._place = np.full(self._engine.devices * size, -1)  # of a row's episode; −1 if free
        self._speaking: dict[int, _Turn] = {}
        self._waiting: dict[int, Callable[[], Episode]] = {}
        self._ended: dict[int, Episode] = {}

    def play(self) -> list[Episode]:
        while len(self._ended) < len(self._keys):
            if len(self._waiting) >= _WAITING_PER_SPEAKER * len(self._speaking):
                self._collect()
                self._admit()
                self._collect()
            if self._speaking:
                self._next_token()
        return [self._ended[place] for place in range(len(self._keys))]

    def _admit(self) -> None:
        """Starts new episodes in the free rows, on the emptiest device first."""
        self._engine.clear(np.flatnonzero(self._place < 0).tolist())
        while self._queue:
            free = (self._place < 0).reshape(self._engine.devices, -1)
            device = free.sum(-1).argmax()
            rows = (device * free.shape[1] + np.flatnonzero(free[device])).tolist()
            if len(rows) < len(self._queue[0]):
                return
            for row, place in zip(rows, self._queue.popleft(), strict=False):
                seat, start = self._seat(row), self._starts[place // self._request.group_size]
                self._place[row] = place
                self._waiting[row] = seat.start(Episode, self._dialogue, seat.env, start)

    def _collect(self) -> None:
        """Waits for every tool, and begins the next turn of the episodes that go on."""
        episodes = {row: wait() for row, wait in sorted(self._waiting.items())}
        self._waiting.clear()
        turns = np.zeros(len(self._place), np.int32)
        for row, episode in episodes.items():
            turns[row] = len(episode.rewards) - len(episode.start.history)
        noise = draw_noise(self._keys[self._place], turns, self._dialogue.limits.turn_tokens)
        for row, episode in episodes.items():
            if episode.end is None:
                unread = episode.tokens[self._engine.length[row] :]
                self._speaking[row] = _Turn(episode, noise[row], unread)
            else:
                self._ended[self._place[row]], self._place[row] = episode, -1

    def _next_token(self) -> None:
        """A turn's last token is read later, with the reply."""
        rows, turns = list(self._speaking), list(self._speaking.values())
        self._engine.append(rows, [turn.unread for turn in turns])
        noise = np.array([turn.noise[len(turn.tokens)] for turn in turns])
        drawn = self._engine.sample(np.array(rows), noise, self._request.temperature)
        for row, turn, token, logp in zip(rows, turns, *(x.tolist() for x in drawn), strict=True):
            turn.tokens.append(token)
            turn.logp.append(logp)
            turn.unread = [token]
            if token in self._dialogue.chat.stop_ids or len(turn.tokens) >= turn.episode.room:
                self._waiting[row] = self._seat(row).start(_act, self._speaking.pop(row))


def _act(turn: _Turn) -> Episode:
    turn.episode.act(turn.tokens, turn.logp)
    return turn.episode
