"""Runs a tool so that raising, hanging or flooding costs no more than its own episode.

This contains a tool's mistakes. It is no defence against a tool that was written to do harm.
"""

import asyncio
import ctypes
import dataclasses
import enum
import inspect
import math
import sqlite3
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import numpy as np
import pydantic

T = TypeVar("T")
CUT = "…"


class InfrastructureError(Exception):
    """A tool raises this for a fault that is not the agent's. The episode is then left out."""


class HungError(Exception):
    pass


def within(seconds: float, function: Callable[[], T]) -> T:
    """Raises what the function does, or else `HungError`."""
    result: Future[T] = Future()

    def work() -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)
        except BaseException as error:  # sys.exit() in a tool must not end the run
            result.set_exception(RuntimeError(f"the tool exited with {error!r}"))

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    if wait([result], seconds).done:
        return result.result()
    # A busy loop would slow every other episode. This ends it at its next line of Python.
    stop = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(*stop)
    raise HungError


def awaited(result: Any) -> Any:
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def plain(value: Any, limit: float = math.inf) -> Any:
    """The value as JSON data, read only until it passes about `limit` characters."""
    left = limit

    def convert(value: Any) -> Any:
        nonlocal left
        left -= 1
        value = _simpler(value)
        if isinstance(value, Mapping):
            return {str(key): convert(value[key]) for key in while_room(value)}
        if isinstance(value, Iterable) and not isinstance(value, str | bytes):
            return [convert(item) for item in while_room(value)]
        if isinstance(value, float) and not math.isfinite(value):
            return None
        if value is None or isinstance(value, bool | int | float):
            left -= len(str(value))  # too long an integer raises here, as the tool's own error
            return value
        text = str(value)[: None if limit == math.inf else int(limit) + 1]
        left -= len(text)
        return text

    def while_room(items: Iterable[Any]) -> Iterable[Any]:
        for item in items:
            if left < 0:
                return
            yield item

    return convert(value)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}{CUT} (cut at {limit} characters)"


def _simpler(value: Any) -> Any:
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, set | frozenset):  # whose order changes from one process to the next
        return sorted(value, key=str)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if as_dict := getattr(value, "_asdict", getattr(value, "to_dict", None)):
        return as_dict()  # of a named tuple, or from pandas
    return dict(value) if isinstance(value, sqlite3.Row) else value
