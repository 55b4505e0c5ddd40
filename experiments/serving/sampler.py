"""Samples turns as they are asked for, in one batch that they join and leave at any token.

A row of the cache keeps its context after its turn. A later turn starts from the longest match
among all rows, so an episode pays only for its new tokens, and a group shares its prompt.
"""

import collections
import contextlib
import dataclasses
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError

import numpy as np

from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Host
from turnax.experiments.data.examples import common_start
from turnax.experiments.devices import Devices
from turnax.experiments.models.model import Model
from turnax.experiments.rollout.engine import Engine, draw_noise
from turnax.experiments.serving.exchange import ApiError

CONTEXT_TOKENS = 4096  # by default

_MOST_PREFIXES = 3  # each compiles the model again, so the last is empty
_LONGEST_PAUSE = 0.05  # seconds


@dataclasses.dataclass(eq=False)
class Job:
    owner: object  # whose later turns will go on from this one
    context: Host
    shared: Callable[[], int]  # how many of its tokens other episodes are likely to start with
    room: int  # for sampled tokens
    temperature: float
    key: Host
    turn: int
    stops_after: Callable[[list[int]], bool]  # called with the tokens so far, as each is drawn
    tokens: list[int] = dataclasses.field(default_factory=list)
    logp: list[float] = dataclasses.field(default_factory=list)
    done: Future[None] = dataclasses.field(default_factory=Future)  # cancel it to drop the job


@dataclasses.dataclass(frozen=True)
class _Release:
    owner: object


class Sampler:
    def __init__(
        self, model: Model, rows: int, max_tokens: int, turn_tokens: int, devices: Devices
    ) -> None:
        self.model, self.max_tokens, self.turn_tokens = model, max_tokens, turn_tokens
        self._rows, self._devices = rows, devices
        self.prefix: Host = np.zeros(0, np.int32)  # of every context so far
        self.engine: Engine | None = None
        self._prefixes = 0
        self._inbox: queue.SimpleQueue[Job | _Release | None] = queue.SimpleQueue()

    def share_no_prefix(self) -> None:
        """For clients that have nothing in common. The model then compiles before the first."""
        self._use_prefix(np.zeros(0, np.int32))

    @contextlib.contextmanager
    def running(self, variables: Variables) -> Iterator[Future[None]]:
        """Samples with these weights. It yields a future that is set if the model fails."""
        self._variables, self._inbox, failure = variables, queue.SimpleQueue(), Future[None]()
        self._waiting: collections.deque[Job] = collections.deque()
        self._speaking: dict[int, tuple[Job, Host]] = {}  # by row, with its noise
        if self.engine:
            self._open(self.engine)
        thread = threading.Thread(target=self._work, args=(failure,), daemon=True)
        thread.start()
        try:
            yield failure
        finally:
            self._inbox.put(None)
            thread.join()
            del self._variables
            self._refuse_the_rest()
            if self.engine and not failure.done():
                self.engine.close()

    def submit(self, job: Job) -> None:
        self._inbox.put(job)

    def release(self, owner: object) -> None:
        """Its rows are the first to be used again."""
        self._inbox.put(_Release(owner))

    def _refuse_the_rest(self) -> None:
        left = [*self._waiting, *(job for job, _ in self._speaking.values())]
        for job in left + [self._inbox.get() for _ in range(self._inbox.qsize())]:
            if isinstance(job, Job):
                with contextlib.suppress(InvalidStateError):
                    job.done.set_exception(ApiError(503, "the policy has stopped sampling"))

    def _work(self, failure: Future[None]) -> None:
        pause = 0.0
        try:
            while self._receive(pause):
                admitted, started = self._admit(), time.perf_counter()
                if self._speaking:
                    self._next_token(admitted)
                    pause = min((time.perf_counter() - started) / 2, _LONGEST_PAUSE)
        except Exception as error:
            failure.set_exception(error)

    def _receive(self, pause: float) -> bool:
        """Requests come in bursts, and a pass costs little more for many than for one. So after
        one it waits for the next, for less time than a pass takes.
        """
        timeout = 0.0 if self._speaking or self._waiting else None
        with contextlib.suppress(queue.Empty):
            for _ in range(2 * self._rows):
                item = self._inbox.get(timeout=timeout)
                if item is None:
                    return False
                if isinstance(item, Job):
                    self._waiting.append(item)
                    timeout = pause
                elif self.engine:
                    self._used[[owner is item.owner for owner in self._owners]] = 0
        return True

    def _admit(self) -> list[int]:
        """Gives idle rows to waiting jobs, and computes their contexts."""
        self._speaking = {row: x for row, x in self._speaking.items() if not x[0].done.cancelled()}
        self._waiting = collections.deque(j for j in self._waiting if not j.done.cancelled())
        for job in list(self._waiting):
            self._fit_prefix(job)
        if not (self.engine and self._waiting and len(self._speaking) < len(self._used)):
            return []
        count = min(len(self._waiting), len(self._used) - len(self._speaking))
        jobs = [self._waiting.popleft() for _ in range(count)]
        contexts = [np.append(j.context, j.tokens)[len(self.prefix) :].astype(int) for j in jobs]
        rows, sources, lengths = self._place(self.engine, contexts)
        self.engine.branch(rows, sources, lengths)
        self.engine.append(rows, [x[n:].tolist() for x, n in zip(contexts, lengths, strict=True)])
        for row, job, context in zip(rows, jobs, contexts, strict=True):
            noise = draw_noise(job.key[None], np.array([job.turn], np.int32), self.turn_tokens)[0]
            self._speaking[row], self._owners[row] = (job, noise), job.owner
            self._tokens[row, : len(context)] = context
        return rows

    def _place(self, engine: Engine, contexts: list[Host]) -> tuple[list[int], ...]:
        """For each context its row, the row that it starts from, and how much of that it keeps."""
        idle = np.ones(len(self._used), bool)
        idle[list(self._speaking)] = False
        device = np.arange(len(idle)) // engine.rows_per_device
        matches = [self._matches(engine, context) for context in contexts]
        rows: dict[int, int] = {}
        for i, match in enumerate(matches):  # first those that go on where a row stopped
            if (whole := match * (idle & (match == engine.length))).any():
                rows[i] = int(whole.argmax())
                idle[rows[i]] = False
        for i in (i for i in range(len(contexts)) if i not in rows):
            free = np.flatnonzero(idle)
            busy = np.bincount(device, ~idle)[device[free]]
            rows[i] = int(free[np.lexsort([busy, self._used[free]])[0]])
            idle[rows[i]] = False
        placed = [rows[i] for i in range(len(contexts))]
        usable = [m * (device == device[row]) for m, row in zip(matches, placed, strict=True)]
        sources = [int(match.argmax()) for match in usable]
        return placed, sources, [int(match.max()) for match in usable]

    def _matches(self, engine: Engine, context: Host) -> Host:
        """How far each row agrees with a context, whose last token is always computed again."""
        same = self._tokens[:, : len(context)] == context
        same[:, -1] = False
        return np.asarray(np.minimum(same.argmin(-1), engine.length))

    def _next_token(self, admitted: list[int]) -> None:
        assert self.engine
        if rows := [row for row in self._speaking if row not in admitted]:
            last = [self._speaking[row][0].tokens[-1:] for row in rows]
            self._tokens[rows, self.engine.length[rows]] = np.ravel(last)
            self.engine.append(rows, last)
        ordered = sorted(self._speaking.items(), key=lambda item: item[1][0].temperature)
        for temperature, group in itertools.groupby(ordered, lambda item: item[1][0].temperature):
            own = dict(group)
            noise = np.array([noise[len(job.tokens)] for job, noise in own.values()])
            drawn = self.engine.sample(np.array(list(own)), noise, temperature)
            for row, token, logp in zip(own, *(x.tolist() for x in drawn), strict=True):
                self._say(row, token, logp)

    def _say(self, row: int, token: int, logp: float) -> None:
        job = self._speaking[row][0]
        job.tokens.append(token)
        job.logp.append(logp)
        if job.stops_after(job.tokens) or len(job.tokens) == job.room:
            del self._speaking[row]
            self._used[row] = self._used.max() + 1
            with contextlib.suppress(InvalidStateError):  # it was cancelled just now
                job.done.set_result(None)

    def _fit_prefix(self, job: Job) -> None:
        """The engine reads a prefix once for all rows. It is what every context has begun with."""
        if self.engine is None:
            prefix = job.context[: min(job.shared(), len(job.context) - 1)]
        else:
            most = min(len(self.prefix), len(job.context) - 1)
            prefix = common_start([self.prefix, job.context], most)
            if len(prefix) == len(self.prefix):
                return
            self.engine.close()
            prefix = prefix[: len(self.model.chat.stable_start(prefix.tolist()))]
            prefix = prefix if self._prefixes + 1 < _MOST_PREFIXES else prefix[:0]
        self._open(self._use_prefix(np.array(prefix, np.int32)))
        self._waiting.extendleft(job for job, _ in self._speaking.values())
        self._speaking = {}

    def _use_prefix(self, prefix: Host) -> Engine:
        self.prefix, self._prefixes = prefix, self._prefixes + 1
        width = self.max_tokens - len(prefix)
        self.engine = Engine(self.model.arch, prefix, self._rows, width, self._devices)
        return self.engine

    def _open(self, engine: Engine) -> None:
        engine.open(self._variables)
        rows = len(engine.length)
        self._tokens = np.zeros((rows, self.max_tokens - len(self.prefix)), np.int32)
        self._used = np.zeros(rows, np.int64)  # the higher, the more recently
        self._owners: list[object] = [None] * rows
