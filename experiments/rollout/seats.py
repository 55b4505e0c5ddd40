"""Environment instances that work at the same time, so that slow tools wait together."""

import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from turnax.experiments.rollout.environments import TextEnv

T = TypeVar("T")
_Call = tuple[Callable[[], Any], Future[Any]]


class Seat:
    """An instance that is made, used and closed on one thread, as SQLite for one requires."""

    def __init__(self, make: Callable[[], TextEnv], own_thread: bool) -> None:
        self._calls: queue.SimpleQueue[_Call | None] | None = None
        self._latest: Future[Any] = Future()
        if own_thread:
            self._calls = queue.SimpleQueue()
            # Not an executor's thread, which Python would wait for at exit even if a tool hangs.
            threading.Thread(target=_serve, args=(self._calls,), daemon=True).start()
        self.env = self.start(make)()

    def start(self, function: Callable[..., T], *args: Any) -> Callable[[], T]:
        """Starts a call, and gives a function that waits for its result."""
        if self._calls is None:
            result = function(*args)
            return lambda: result
        self._latest = Future()
        self._calls.put((functools.partial(function, *args), self._latest))
        return self._latest.result

    def close(self) -> Callable[[], None]:
        """Starts closing. A run that was interrupted does not wait for a tool that is at work."""
        busy = self._calls is not None and not self._latest.done()
        wait = self.start(self.env.close)
        if self._calls is not None:
            self._calls.put(None)
        return (lambda: None) if busy else wait


def _serve(calls: queue.SimpleQueue[_Call | None]) -> None:
    for function, future in iter(calls.get, None):
        try:
            future.set_result(function())
        except BaseException as error:  # raised again in whoever waits
            future.set_exception(error)
