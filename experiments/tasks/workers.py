"""Environment instances that work at the same time, so that slow tools wait together."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from turnax.experiments.tasks.environments import EnvSpec
from turnax.experiments.tasks.guard import CallThread, GuardedEnv

T = TypeVar("T")


class EnvWorker:
    """An instance, and a thread that runs its episodes. That thread outlives a call that hangs."""

    def __init__(self, spec: EnvSpec, timeout: float, own_thread: bool) -> None:
        self.env = GuardedEnv(spec, timeout, own_thread=own_thread, renews=True)
        self._thread = CallThread() if own_thread else None
        self._latest: Future[Any] | None = None

    def start(self, function: Callable[..., T], *args: Any) -> Callable[[], T]:
        """Starts a call, and gives a function that waits for its result."""
        if self._thread is None:
            result = function(*args)
            return lambda: result
        self._latest = self._thread.submit(functools.partial(function, *args))
        return self._latest.result

    def close(self) -> Callable[[], None]:
        """Starts closing. A run that was interrupted does not wait for a tool that is at work."""
        busy = self._latest is not None and not self._latest.done()
        wait = self.start(self.env.close)
        if self._thread is not None:
            self._thread.stop()
        return (lambda: None) if busy else wait
