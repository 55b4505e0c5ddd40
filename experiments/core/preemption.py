"""SIGTERM, which a scheduler sends some time before it takes a job's machine away."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferring_sigterm() -> Iterator[list[int]]:
    """Yields a list that is empty until the signal has come. Only the main thread gets signals."""
    received: list[int] = []
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
            stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        yield received
