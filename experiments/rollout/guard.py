"""Calls into a user's environment, which may raise, exit or never return."""

import contextlib
import logging
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, Self, TypeVar

from turnax.experiments.errors import USER_CODE_ERRORS, UserError, describe
from turnax.experiments.rollout.environments import TaskEnv, TextEnv

T = TypeVar("T")
SLOW_SECONDS = 30.0  # after which a call is named

_log = logging.getLogger(__name__)
_last_named = -SLOW_SECONDS


class EnvError(Exception):
    """The environment failed, which loses its episode. The message says how."""


class _Interrupt(BaseException):
    """Not an `Exception`, which the environment might catch."""


class Worker:
    """A thread that runs calls in order. Python would wait for an executor's at exit."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        self._calls.put((function, future := Future[T]()))
        return future

    def stop(self) -> None:
        """Once its calls are done."""
        self._calls.put(None)

    def _serve(self) -> None:
        for function, future in iter(self._calls.get, None):
            try:
                future.set_result(function())
            except BaseException as error:  # raised again in whoever waits
                future.set_exception(error)


class GuardedEnv:
    """An instance that is made, used and closed on one thread, as SQLite for one requires.

    A thread cannot be stopped. So when a call on the instance's own thread hangs, both are given
    up, and the next call makes new ones.
    """

    def __init__(self, source: TaskEnv, timeout: float, *, own_thread: bool = False) -> None:
        self.source, self._timeout, self._own_thread = source, timeout, own_thread
        self._worker: Worker | None = None
        self.env: TextEnv | None = None
        try:
            self.call("creating it", lambda _: None)
        except EnvError as error:
            raise UserError(f"cannot create the environment {source.name}: {error}") from error

    def call(self, what: str, function: Callable[[TextEnv], T]) -> T:
        """Gives `function(env)`, or raises an `EnvError`. A `UserError` passes."""
        if self.env is None:
            self._worker = Worker() if self._own_thread else None
            self.env = self._run("creating it", self.source.make)
        env = self.env
        return self._run(what, lambda: function(env))

    def close(self) -> None:
        try:
            if self.env is not None:
                self._run("close()", self.env.close)
        except EnvError as error:
            _log.warning("warning: %s failed to close: %s", self.source.name, error)
        finally:
            self._give_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, what: str, function: Callable[[], T]) -> T:
        try:
            if self._worker is None:
                with time_limit(self.source.name, what, self._timeout):
                    return function()
            result = self._worker.submit(function)
            if _outlasts(result, self.source.name, what, self._timeout):
                if self.env is not None:
                    self._worker.submit(self.env.close)  # should it ever return
                self._give_up()
                raise _timed_out(what, self._timeout)
            return result.result()
        except UserError:
            raise
        except USER_CODE_ERRORS as error:
            _log.debug("%s failed in %s", self.source.name, what, exc_info=error)
            raise EnvError(describe(error, self.source.secrets)) from error

    def _give_up(self) -> None:
        if self._worker is not None:
            self._worker.stop()
        self._worker = self.env = None


@contextlib.contextmanager
def time_limit(name: str, what: str, seconds: float) -> Iterator[None]:
    """Raises `TimeoutError` in a block that takes longer, if this is the main thread.

    It sends SIGURG, which nothing else here uses and which is ignored if it comes late. An
    environment that needs the main thread often needs it for SIGALRM.
    """
    finished, main = Future[None](), threading.main_thread()
    can_interrupt = threading.current_thread() is main and hasattr(signal, "SIGURG")

    def watch() -> None:
        if _outlasts(finished, name, what, seconds) and can_interrupt:
            signal.pthread_kill(main.ident or 0, signal.SIGURG)

    def interrupt(*_: object) -> None:
        if not finished.done():
            raise _Interrupt

    before = signal.signal(signal.SIGURG, interrupt) if can_interrupt else None
    threading.Thread(target=watch, daemon=True).start()
    try:
        try:
            yield
        finally:
            finished.set_result(None)
    except _Interrupt:
        raise _timed_out(what, seconds) from None
    finally:
        if before is not None:
            signal.signal(signal.SIGURG, before)


def _outlasts(result: Future[Any], name: str, what: str, seconds: float) -> bool:
    """Waits for a call, and names it if it is slow. Of many slow calls at once, it names one."""
    global _last_named
    if wait([result], min(SLOW_SECONDS, seconds)).done:
        return False
    if seconds > SLOW_SECONDS and time.monotonic() - _last_named >= SLOW_SECONDS:
        _last_named = time.monotonic()
        message = "%s: %s has taken %g s so far. turnax waits for rollout.step_timeout, %g s."
        _log.warning(message, name, what, SLOW_SECONDS, seconds)
    return not wait([result], max(seconds - SLOW_SECONDS, 0)).done


def _timed_out(what: str, seconds: float) -> TimeoutError:
    return TimeoutError(f"{what} did not return within rollout.step_timeout, {seconds:g} s")
