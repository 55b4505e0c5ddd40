"""Environment instances that work at the same time, so that slow tools wait together."""

import concurrent.futures
from collections.abc import Callable
from typing import Any, TypeVar

from turnax.experiments.rollout.environments import TextEnv

T = TypeVar("T")


class Seat:
    """An instance that is made, used and closed on one thread, as SQLite for one requires."""

    def __init__(self, make: Callable[[], TextEnv], own_thread: bool) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1) if own_thread else None
        self.env = self.start(make)()

    def start(self, function: Callable[..., T], *args: Any) -> Callable[[], T]:
        """Starts a call, and gives a function that waits for its result."""
        if self._thread:
            return self._thread.submit(function, *args).result
        result = function(*args)
        return lambda: result

    def close(self) -> None:
        self.start(self.env.close)()
        if self._thread:
            self._thread.shutdown()
