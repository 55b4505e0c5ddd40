"""Times a block, and apart from that the time that JAX spent compiling in it."""

import time
from typing import Self

import jax

_COMPILING = "/jax/core/compile/"  # begins the names of tracing, lowering and compiling


class Stopwatch:
    """`seconds` and `compiling` are set when the block ends."""

    def __enter__(self) -> Self:
        self._spans: list[tuple[float, float]] = []
        jax.monitoring.register_event_time_span_listener(self._note)
        self._started = time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self.seconds = time.perf_counter() - self._started
        jax.monitoring.unregister_event_time_span_listener(self._note)
        self.compiling, reached = 0.0, 0.0
        for start, end in sorted(self._spans):  # one trace may hold others
            self.compiling += max(end - max(start, reached), 0.0)
            reached = max(reached, end)

    def _note(self, event: str, start_time: float, end_time: float, **details: str | int) -> None:
        if event.startswith(_COMPILING):
            self._spans.append((start_time, end_time))
