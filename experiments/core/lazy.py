"""Arrays that are read only when they are needed, so that a host never holds a whole model."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class LazyArray:
    """`np.asarray` reads it, each time anew. `x[i]` is lazy too."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], Any]
    layers: Sequence[Any] = ()  # if it is a stack of these, which can be read one by one

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.read(), dtype or self.dtype, copy=copy)

    def __getitem__(self, i: int) -> Any:
        if self.layers:
            return self.layers[i]
        index = range(self.shape[0])[i]
        return LazyArray(self.shape[1:], self.dtype, lambda: np.array(self.read()[index]))


def as_float32(x: Any) -> Any:
    if x.dtype == np.float32:
        return x
    return LazyArray(x.shape, np.dtype(np.float32), lambda: np.asarray(x))


def stacked(layers: Sequence[Any]) -> LazyArray:
    shape, dtype = (len(layers), *layers[0].shape), np.dtype(layers[0].dtype)

    def read() -> np.ndarray:
        stack = np.empty(shape, dtype)
        for i, layer in enumerate(layers):
            stack[i] = np.asarray(layer)
        return stack

    return LazyArray(shape, dtype, read, layers)
