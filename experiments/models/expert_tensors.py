"""Qwen's files may have three matrices for each expert, where the model has two stacks a layer."""

import collections
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from turnax.experiments.core.errors import UserError
from turnax.experiments.core.lazy import LazyArray

_OF_ONE = re.compile(r"(?P<experts>.+\.experts)\.(?P<number>\d+)\.(gate|up|down)_proj\.weight")
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def with_experts_stacked(tensors: Mapping[str, LazyArray]) -> dict[str, LazyArray]:
    """Lazily replaces the matrices of single experts, if there are any, by their stacks."""
    counts = collections.Counter[str]()
    for match in filter(None, map(_OF_ONE.fullmatch, tensors)):
        counts[match["experts"]] = max(counts[match["experts"]], int(match["number"]) + 1)
    result = dict(tensors)
    for experts, count in counts.items():
        for stack in _PARTS:
            name = f"{experts}.{stack}"
            matrices = [_take(result, own) for own in _names(name, count)]
            result[name] = _stacked(name, matrices, count)
    return result


def with_experts_apart(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `with_experts_stacked`. Matrices that are read in order read their stack once."""
    read = functools.lru_cache(1)(lambda name: np.asarray(tensors[name]))

    def matrix(stack: str, shape: tuple[int, ...], index: int) -> np.ndarray:
        return np.asarray(read(stack).reshape(-1, *shape)[index]).copy()

    result = {}
    for name, x in tensors.items():
        if not name.endswith(tuple(f".experts.{stack}" for stack in _PARTS)):
            result[name] = x
            continue
        count, rows, columns = x.shape
        names = list(_names(name, count))
        shape = rows * count // len(names), columns
        for i, own in enumerate(names):
            result[own] = LazyArray(
                shape, np.dtype(x.dtype), functools.partial(matrix, name, shape, i)
            )
    return result


def _names(stack: str, count: int) -> Iterator[str]:
    """Names the matrices of a stack, in the order of its rows."""
    experts, _, kind = stack.rpartition(".")
    return (f"{experts}.{i}.{part}.weight" for i in range(count) for part in _PARTS[kind])


def _take(tensors: dict[str, LazyArray], name: str) -> LazyArray:
    if name not in tensors:
        raise UserError(f"the model's files lack {name}")
    return tensors.pop(name)


def _stacked(name: str, matrices: list[LazyArray], count: int) -> LazyArray:
    first = matrices[0]
    if first.ndim != 2 or any(x.shape != first.shape for x in matrices):
        raise UserError(f"the experts of {name} differ in shape")
    shape = count, first.shape[0] * len(matrices) // count, first.shape[1]
    return LazyArray(
        shape, first.dtype, lambda: np.stack([*map(np.asarray, matrices)]).reshape(shape)
    )
