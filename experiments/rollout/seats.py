"""Environment instances that work at the same time, so that slow tools wait together."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from turnax.experiments.rollout.environments import TaskEnv
from turnax.experiments.rollout.guard import GuardedEnv, Worker

T = TypeVar("T")


class Seat:
    """An instance, and a thread that plays it. That thread outlives a call that hangs."""

    def __init__(self, source: TaskEnv, timeout: float, own_thread: bool) -> None:
        self.env = GuardedEnv(source, timeout, own_thread=own_thread)
        self._worker = Worker() if own_thread else None
        self._latest: Future[Any] | None = None

    def start(self, function: Callable[..., T], *args: Any) -> Callable[[], T]:
        """Starts a call, and gives a function that waits for its result."""
        if self._worker is None:
            result = function(*args)
            return lambda: result
        self._latest = self._worker.submit(functools.partial(function, *args))
        return self._latest.result

    def close(self) -> Callable[[], None]:
        """Starts closing. A run that was interrupted does not wait for a tool that is at work."""
        busy = self._latest is not None and not self._latest.done()
        wait = self.start(self.env.close)
        if self._worker is not None:
            self._worker.stop()
        return (lambda: None) if busy else wait
