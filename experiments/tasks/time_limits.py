"""Names a call into a user's code that is slow, and ends one that hangs."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any

SLOW_SECONDS = 30.0  # after which a call is named

_log = logging.getLogger(__name__)
_last_named = -SLOW_SECONDS


class _Interrupt(BaseException):
    """Not an `Exception`, which the environment might catch."""


@contextlib.contextmanager
def time_limit(name: str, what: str, seconds: float) -> Iterator[None]:
    """Raises `TimeoutError` in a block that takes longer, if this is the main thread.

    It sends SIGURG, which nothing else here uses and which is ignored if it comes late. An
    environment that needs the main thread often needs it for SIGALRM.
    """
    finished, main = Future[None](), threading.main_thread()
    can_interrupt = threading.current_thread() is main and hasattr(signal, "SIGURG")

    def watch() -> None:
        if outlasts(finished, name, what, seconds) and can_interrupt:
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
        raise timed_out(what, seconds) from None
    finally:
        if before is not None:
            signal.signal(signal.SIGURG, before)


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
