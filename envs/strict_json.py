"""JSON as a model must write it: no NaN, and no key twice, which would be two answers in one."""

import json
import math
from typing import Any

_DEEPEST = 32  # levels. More would exhaust the stack of whatever walks them later.


def loads(text: str) -> Any:
    value, end = value_at(text := text.strip(" \t\n\r"), 0)
    if end < len(text):
        raise ValueError("more text follows the value")
    return value


def value_at(text: str, start: int) -> tuple[Any, int]:
    """The value that begins there, and where it ends. It raises `ValueError` if there is none."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if _deeper_than(value, _DEEPEST):
        raise ValueError("nested too deeply")
    return value, end


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("a key comes twice")
    return value


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _deeper_than(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_deeper_than(item, levels - 1) for item in items)


_DECODER = json.JSONDecoder(object_pairs_hook=_unique, parse_float=_finite, parse_constant=_finite)
