"""Hosted rollouts: any gymnasium text environment, with the KV cache kept across turns.

An episode's tool starts when the engine hands its turn back, while others go on decoding.
Results are collected at points that depend on tokens and never on the clock, so a run repeats.
"""

import collections
from collections.abc import Callable

import numpy as np

from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Trajectory
from turnax.experiments.config.schema import RolloutConfig
from turnax.experiments.core.devices import Devices
from turnax.experiments.core.memory import collecting_seldom
from turnax.experiments.inference.engine import Engine, GenerationRequest, draw_noise
from turnax.experiments.models.memory import rows_that_fit
from turnax.experiments.rollout.episodes import score_and_check, to_trajectory
from turnax.experiments.rollout.request import RolloutRequest
from turnax.experiments.tasks.episode import Episode
from turnax.experiments.tasks.token_runner import TokenRunner
from turnax.experiments.tasks.tokenized import TokenizedEnv
from turnax.experiments.tasks.workers import EnvWorker

# Tool results are prefilled once only one episode in this many is still decoding. Waiting for all
# would spend whole passes on a few long turns.
_PER_STRAGGLER = 4


class HostedRollouts:
    def __init__(
        self, tokenized: TokenizedEnv, config: RolloutConfig, devices: Devices, max_episodes: int
    ) -> None:
        """`max_episodes` is the size of the largest request that this host expects."""
        model, width = tokenized.model.transformer, tokenized.limits.max_tokens
        rows = min(config.parallel or rows_that_fit(model, width, devices), max_episodes)
        self.tokenized, self.limits = tokenized, tokenized.limits
        self.engine = Engine(model, tokenized.prefix, rows, width, devices)
        # An environment in pure JAX does no I/O, so threads would not help it.
        self._threads = config.threads and tokenized.env.jax_env is None
        self.workers: dict[int, EnvWorker] = {}  # by row of the engine

    @collecting_seldom()
    def __call__(self, variables: Variables, request: RolloutRequest) -> Trajectory:
        episodes = self.episodes(variables, request)
        return to_trajectory(episodes, request, self.tokenized.prefix, self.limits)

    def episodes(self, variables: Variables, request: RolloutRequest) -> list[Episode]:
        self.engine.open(variables)
        episodes = _Scheduler(self, request).run()
        self.engine.close()
        score_and_check(list(self.workers.values()), self.limits.max_turns, episodes, request)
        return episodes

    def worker(self, row: int) -> EnvWorker:
        if row not in self.workers:
            tokenized = self.tokenized
            self.workers[row] = EnvWorker(tokenized.env, tokenized.step_timeout, self._threads)
        return self.workers[row]

    def close(self) -> None:
        for wait in [self.workers.popitem()[1].close() for _ in range(len(self.workers))]:
            wait()


class _Scheduler:
    """A request in progress. Each row of the engine is free, decoding, or waiting for its tool."""

    def __init__(self, rollouts: HostedRollouts, request: RolloutRequest) -> None:
        self._rollouts, self._engine, self._request = rollouts, rollouts.engine, request
        self._starts, self._keys = request.starts(), request.keys().reshape(-1, 2)
        # A group starts together on one device, where its members can share their tokens.
        size = self._engine.cache.rows_per_device
        groups = np.arange(len(self._keys)).reshape(len(self._starts), -1).tolist()
        self._queue = collections.deque(
            group[i : i + size] for group in groups for i in range(0, len(group), size)
        )
        self._index = np.full(len(self._engine.cache.length), -1)  # of a row's episode; −1 if free
        self._runners: dict[int, TokenRunner] = {}
        self._waiting: dict[int, Callable[[], None]] = {}  # each waits for a row's environment
        self._ended: dict[int, Episode] = {}

    def run(self) -> list[Episode]:
        while len(self._ended) < len(self._keys):
            if len(self._engine.running) <= self._stragglers:
                self._collect()
                self._admit()
                self._collect()
            if self._engine.running:
                self._decode()
        return [self._ended[i] for i in range(len(self._keys))]

    @property
    def _stragglers(self) -> int:
        return (len(self._waiting) + len(self._engine.running)) // _PER_STRAGGLER

    def _decode(self) -> None:
        """Samples for a while, and starts the tools of the turns that have ended."""
        finished = self._engine.step(self._rollouts.tokenized.chat.stop_ids, self._stragglers)
        actions = {
            row: self._runners[row].action(x.tokens, x.logp, x.details)
            for row, x in finished.items()
        }
        for row, action in actions.items():  # in one burst, since each wakes a thread
            self._waiting[row] = self._runners[row].start_step(action)

    def _admit(self) -> None:
        """Starts new episodes in the free rows, on the emptiest device first."""
        cache = self._engine.cache
        cache.clear(np.flatnonzero(self._index < 0).tolist())
        while self._queue:
            free = self._index < 0
            device = free.reshape(cache.devices, -1).sum(-1).argmax()
            rows = np.flatnonzero(free & (cache.device == device)).tolist()
            if len(rows) < len(self._queue[0]):
                return
            for row, index in zip(rows, self._queue.popleft(), strict=False):
                runner = TokenRunner(self._rollouts.worker(row).env, self._rollouts.tokenized)
                start = self._starts[index // self._request.group_size]
                self._index[row] = index
                self._runners[row] = runner
                self._waiting[row] = runner.start_reset(start)

    def _collect(self) -> None:
        """Waits for every tool, and begins the next turn of the episodes that go on."""
        runners = {row: self._runners[row] for row in sorted(self._waiting)}
        self._wait_for_tools()
        rewritten = {row: x.context for row, x in runners.items() if len(x.episode.rows) > 1}
        self._engine.cache.rewind(rewritten)
        going_on = {}
        for row, runner in runners.items():
            if runner.episode.end is None:
                going_on[row] = runner
            else:
                self._ended[self._index[row]] = runner.episode
                self._index[row] = -1
        if going_on:
            self._begin_turns(going_on)

    def _wait_for_tools(self) -> None:
        """Also plays the turns that an episode's start replays, a round at a time."""
        while self._waiting:
            for row in sorted(self._waiting):
                finish = self._waiting.pop(row)
                finish()
                runner = self._runners[row]
                if action := runner.replayed_action():
                    self._waiting[row] = runner.start_step(action)

    def _begin_turns(self, runners: dict[int, TokenRunner]) -> None:
        turns = np.zeros(len(self._index), np.int32)
        for row, runner in runners.items():
            turns[row] = len(runner.episode.rewards) - len(runner.start.history)
        noise = draw_noise(self._keys[self._index], turns, self._rollouts.limits.turn_tokens)
        for row, runner in runners.items():
            turn = GenerationRequest(runner.turn_tokens, self._request.temperature)
            turn.top_tokens = self._request.top_tokens
            turn.with_routes = not self._request.is_evaluation
            self._engine.add(row, turn, runner.context, noise[row])
