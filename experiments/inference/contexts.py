"""Which tokens each row of the engine has in the KV cache. The arrays are the runner's."""

import abc
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Block(NamedTuple):
    """A run of one row's tokens that has its slots, and is yet to be computed."""

    row: int
    start: int
    tokens: tuple[int, ...]


class CacheManager(abc.ABC):
    """Each row is a context, after the shared prefix. Row r is on device `device[r]`."""

    def __init__(self, rows: int, max_tokens: int, devices: int) -> None:
        self.devices = devices
        self.rows_per_device = -(-rows // devices)
        self.capacity = self.rows_per_device * max_tokens  # slots on each device
        self.device = np.repeat(np.arange(devices), self.rows_per_device)
        self.slots, self.tokens = np.zeros((2, len(self.device), max_tokens), np.int32)
        self.length = np.zeros(len(self.device), np.int32)
        self.computed_tokens = 0

    @abc.abstractmethod
    def allocate(self, new: Mapping[int, Sequence[int]], width: int) -> list[list[Block]]:
        """Adds tokens to rows, and returns each device's new blocks, of at most `width` tokens."""

    @abc.abstractmethod
    def branch(self, rows: Sequence[int], sources: Sequence[int], lengths: Sequence[int]) -> None:
        """Makes each row the start of a source on its device."""

    def free_slots(self) -> np.ndarray | None:
        """Returns the slots that decoding may take, unless each position has a slot of its own."""
        return None

    def take_copies(self) -> list[tuple[int, int]]:
        """Returns the rows that the runner must now copy, in order, each with the row to fill."""
        return []

    def clear(self, rows: Sequence[int]) -> None:
        self.set_lengths(rows, 0)

    def set_lengths(self, rows: Sequence[int], lengths: ArrayLike) -> None:
        """Says how many of these rows' tokens are in the cache."""
        self.length[rows] = lengths

    def reusable(self, rows: ArrayLike | slice, lengths: ArrayLike) -> np.ndarray:
        """Says how many tokens of these rows stay in the cache, if each is cut to its length."""
        return np.asarray(lengths)

    def rewind(self, contexts: Mapping[int, Sequence[int]]) -> None:
        """Cuts each of these rows back to the start that it shares with its new context."""
        if rows := list(contexts):
            lengths = [self.matches(np.array(x), row) if x else 0 for row, x in contexts.items()]
            self.set_lengths(rows, list(map(int, lengths)))

    def matches(self, context: np.ndarray, rows: int | slice = slice(None)) -> np.ndarray:
        """How far each row agrees with a context, whose last token is always computed again."""
        same = self.tokens[rows, : len(context)] == context
        same[..., -1] = False
        return self.reusable(rows, np.minimum(same.argmin(-1), self.length[rows]))
