"""Runs the engine on a thread of its own, for requests that come at any time.

A request starts from the longest match among the rows' contexts, so an episode pays only for its
new tokens, and a group shares its prompt.
"""

import collections
import contextlib
import dataclasses
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple

import numpy as np

from turnax.algos.policy.transformer import Variables
from turnax.experiments.core.devices import Devices
from turnax.experiments.data.examples import common_start
from turnax.experiments.inference.contexts import CacheManager
from turnax.experiments.inference.engine import Engine, GenerationRequest, draw_noise
from turnax.experiments.models.model import Model

_MOST_PREFIXES = 3  # each compiles the model again, so the last is empty
_LONGEST_PAUSE = 0.05  # seconds
_PASSES = 8  # between looks at new requests, stop strings and cancellations


class EngineStoppedError(Exception):
    pass


@dataclasses.dataclass(eq=False, kw_only=True)
class AsyncRequest(GenerationRequest):
    owner: object  # whose later turns will go on from this one
    context: np.ndarray
    shared: Callable[[], int]  # how many of its tokens other episodes are likely to start with
    key: np.ndarray
    turn: int
    done: Future[None] = dataclasses.field(default_factory=Future)  # cancel it to abort


class _Release(NamedTuple):
    owner: object


class AsyncEngine:
    def __init__(
        self, model: Model, rows: int, max_tokens: int, turn_tokens: int, devices: Devices
    ) -> None:
        self.model, self.max_tokens, self.turn_tokens = model, max_tokens, turn_tokens
        self._rows, self._devices = rows, devices
        self.prefix: np.ndarray = np.zeros(0, np.int32)  # of every context so far
        self.engine: Engine | None = None
        self._prefixes = 0
        self._inbox: queue.SimpleQueue[AsyncRequest | _Release | None] = queue.SimpleQueue()

    def share_no_prefix(self) -> None:
        """For clients that have nothing in common."""
        self._use_prefix(np.zeros(0, np.int32))

    @contextlib.contextmanager
    def running(self, variables: Variables) -> Iterator[Future[None]]:
        """Samples with these weights. It yields a future that is set if the model fails."""
        self._variables, self._inbox, failure = variables, queue.SimpleQueue(), Future[None]()
        self._waiting: collections.deque[AsyncRequest] = collections.deque()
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
            unread = [self._inbox.get() for _ in range(self._inbox.qsize())]
            _refuse([*self._waiting, *self._running.values(), *unread])
            if self.engine and not failure.done():
                self.engine.close()

    def submit(self, request: AsyncRequest) -> None:
        self._inbox.put(request)

    def release(self, owner: object) -> None:
        """Its rows are the first to be used again."""
        self._inbox.put(_Release(owner))

    @property
    def _running(self) -> dict[int, Any]:
        return self.engine.running if self.engine else {}

    def _work(self, failure: Future[None]) -> None:
        pause = 0.0
        try:
            while self._receive(pause):
                self._admit()
                if self.engine and self._running:
                    started, requests = time.perf_counter(), dict(self._running)
                    stop_ids, stragglers = self.model.chat.stop_ids, len(requests) // 2
                    for row in self.engine.step(stop_ids, stragglers, _PASSES):
                        self._used[row] = self._used.max() + 1
                        with contextlib.suppress(InvalidStateError):  # it was cancelled just now
                            requests[row].done.set_result(None)
                    pause = min((time.perf_counter() - started) / 4, _LONGEST_PAUSE)
        except Exception as error:
            failure.set_exception(error)
            _refuse(
                itertools.chain(self._waiting, self._running.values(), iter(self._inbox.get, None))
            )

    def _receive(self, pause: float) -> bool:
        """Requests come in bursts, and a pass costs little more for many than for one. So after
        one it waits for the next, for less time than a step takes.
        """
        timeout = 0.0 if self._running or self._waiting else None
        with contextlib.suppress(queue.Empty):
            for _ in range(2 * self._rows):
                item = self._inbox.get(timeout=timeout)
                if item is None:
                    return False
                if isinstance(item, AsyncRequest):
                    self._waiting.append(item)
                    timeout = pause
                elif self.engine:
                    self._used[[owner is item.owner for owner in self._owners]] = 0
        return True

    def _admit(self) -> None:
        """Gives idle rows to waiting requests."""
        for row in [row for row, request in self._running.items() if request.done.cancelled()]:
            del self._running[row]
        self._waiting = collections.deque(x for x in self._waiting if not x.done.cancelled())
        for request in list(self._waiting):
            self._fit_prefix(request)
        if not (self.engine and self._waiting and len(self._running) < len(self._used)):
            return
        count = min(len(self._waiting), len(self._used) - len(self._running))
        requests = [self._waiting.popleft() for _ in range(count)]
        contexts = [
            np.append(x.context, x.tokens)[len(self.prefix) :].astype(int) for x in requests
        ]
        rows = self._assign_rows(self.engine.cache, contexts)
        for row, request, context in zip(rows, requests, contexts, strict=True):
            turns = np.array([request.turn], np.int32)
            noise = draw_noise(request.key[None], turns, self.turn_tokens)[0]
            self.engine.add(row, request, context.tolist(), noise)
            self._owners[row] = request.owner

    def _assign_rows(self, cache: CacheManager, contexts: list[np.ndarray]) -> list[int]:
        """A row for each context, which then holds as much of it as any row on its device did."""
        idle, device = ~np.isin(np.arange(len(self._used)), list(self._running)), cache.device
        matches, rows = [cache.matches(context) for context in contexts], [-1] * len(contexts)
        for i, match in enumerate(matches):  # first those that go on where a row stopped
            if (whole := match * (idle & (match == cache.length))).any():
                rows[i] = int(whole.argmax())
                idle[rows[i]] = False
        for i in (i for i, row in enumerate(rows) if row < 0):
            free = np.flatnonzero(idle)
            busy = np.bincount(device, ~idle)[device[free]]
            rows[i] = int(free[np.lexsort([busy, self._used[free]])[0]])
            idle[rows[i]] = False
        usable = np.array(matches) * (device == device[rows, None])
        cache.branch(rows, usable.argmax(-1).tolist(), usable.max(-1).tolist())
        return rows

    def _fit_prefix(self, request: AsyncRequest) -> None:
        """The engine computes a prefix once for all rows. It is what every context began with."""
        if self.engine is None:
            prefix = request.context[: min(request.shared(), len(request.context) - 1)]
        else:
            most = min(len(self.prefix), len(request.context) - 1)
            prefix = common_start([self.prefix, request.context], most)
            if len(prefix) == len(self.prefix):
                return
            self.engine.close()
            prefix = prefix[: len(self.model.chat.stable_start(prefix.tolist()))]
            prefix = prefix if self._prefixes + 1 < _MOST_PREFIXES else prefix[:0]
        self._waiting.extendleft(self._running.values())
        self._open(self._use_prefix(np.array(prefix, np.int32)))

    def _use_prefix(self, prefix: np.ndarray) -> Engine:
        self.prefix, self._prefixes = prefix, self._prefixes + 1
        width = self.max_tokens - len(prefix)
        self.engine = Engine(self.model.transformer, prefix, self._rows, width, self._devices)
        return self.engine

    def _open(self, engine: Engine) -> None:
        engine.open(self._variables)
        self._used = np.zeros(len(engine.cache.length), np.int64)  # the higher, the more recently
        self._owners: list[object] = [None] * len(self._used)


def _refuse(items: Iterable[object]) -> None:
    for request in items:
        if isinstance(request, AsyncRequest):
            with contextlib.suppress(InvalidStateError):
                request.done.set_exception(EngineStoppedError())
