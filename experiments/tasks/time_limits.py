"""Names a call into a user's code that is slow, and ends one that hangs."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

SLOW_SECONDS = 30.0  # after which a call is named
_TICK_SECONDS = 0.5

_log = logging.getLogger(__name__)
_last_named = -SLOW_SECONDS


class _Interrupt(BaseException):
    """Not an `Exception`, which the environment might catch."""


@contextlib.contextmanager
def time_limit(name: str, what: str, seconds: float) -> Iterator[None]:
    """Raises `TimeoutError` in a block that takes longer, if this is the main thread.

    It sends SIGURG, which nothing else here uses and which is ignored if it comes late. An
    environment that needs the main thread often needs it for SIGALRM. Code that swallows the
    interrupt gets another after as long again.
    """
    if not can_interrupt():
        with naming_if_slow(name, what, seconds):
            yield
        return
    finished = Future[None]()
    deadline = time.monotonic() + seconds

    def watch() -> None:
        while outlasts(finished, name, what, seconds):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    def interrupt(*_: object) -> None:
        nonlocal deadline
        if time.monotonic() >= deadline and not finished.done():
            deadline += seconds
            raise _Interrupt

    before = signal.signal(signal.SIGURG, interrupt)
    threading.Thread(target=watch, daemon=True).start()
    try:
        with _ticking_once_busy(interrupt, seconds):
            try:
                yield
            finally:
                finished.set_result(None)
    except _Interrupt:
        raise timed_out(what, seconds) from None
    finally:
        if not finished.done():  # the interrupt came just as the block ended
            finished.set_result(None)
        if before is not None:
            signal.signal(signal.SIGURG, before)


def can_interrupt() -> bool:
    """Whether `time_limit` can end a block on this thread."""
    return threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGURG")


@contextlib.contextmanager
def naming_if_slow(name: str, what: str, seconds: float) -> Iterator[None]:
    """Names a slow block, whose limit of `seconds` something else enforces."""
    finished = Future[None]()
    threading.Thread(target=outlasts, args=(finished, name, what, seconds), daemon=True).start()
    try:
        yield
    finally:
        finished.set_result(None)


@contextlib.contextmanager
def _ticking_once_busy(handler: Callable[..., None], seconds: float) -> Iterator[None]:
    """Keeps calling the handler once the process has used the CPU for that long.

    `9**9**9` and a runaway regular expression hold the GIL, so no watching thread gets to run.
    """
    before = signal.signal(signal.SIGVTALRM, handler)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _TICK_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        # By default, a tick that is still on its way would end the process.
        signal.signal(signal.SIGVTALRM, before if callable(before) else _ignore)


def _ignore(*_: object) -> None:
    pass


def outlasts(result: Future[Any], name: str, what: str, seconds: float) -> bool:
    """Waits for a call, and names it if it is slow. Of many slow calls at once, it names one."""
    global _last_named
    if wait([result], min(SLOW_SECONDS, seconds)).done:
        return False
    if seconds > SLOW_SECONDS and time.monotonic() - _last_named >= SLOW_SECONDS:
        _last_named = time.monotonic()
        message = "%s: %s has taken %g s so far. turnax waits for rollout.step_timeout, %g s."
        _log.warning(message, name, what, SLOW_SECONDS, seconds)
    return not wait([result], max(seconds - SLOW_SECONDS, 0)).done


def timed_out(what: str, seconds: float) -> TimeoutError:
    return TimeoutError(f"{what} did not return within rollout.step_timeout, {seconds:g} s")
