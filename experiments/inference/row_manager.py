"""Keeps the books of a cache in which each context has its own row, as an accelerator uses.

Rows cannot share slots, so tokens that another row has computed are copied from it.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from turnax.experiments.inference.contexts import Block, CacheManager


class RowManager(CacheManager):
    def __init__(self, rows: int, max_tokens: int, devices: int) -> None:
        super().__init__(rows, max_tokens, devices)
        on_own_device = np.arange(len(self.device)) % self.rows_per_device
        self.slots[:] = np.arange(max_tokens) * self.rows_per_device + on_own_device[:, None]
        self._copies: list[tuple[int, int]] = []

    def allocate(self, new: Mapping[int, Sequence[int]], width: int) -> list[list[Block]]:
        """Empty rows that get equal tokens, as a group's do, are copies of the first of them."""
        blocks: list[list[Block]] = [[] for _ in range(self.devices)]
        leaders: dict[tuple[int, tuple[int, ...]], int] = {}
        for row, tokens in new.items():
            start, device = int(self.length[row]), int(self.device[row])
            self.tokens[row, start : start + len(tokens)] = tokens
            self.length[row] += len(tokens)
            leader = row if start else leaders.setdefault((device, tuple(tokens)), row)
            if leader != row:
                self._copies.append((leader, row))
                continue
            for offset in range(0, len(tokens), width):
                part = tuple(tokens[offset : offset + width])
                blocks[device].append(Block(row, start + offset, part))
            self.computed_tokens += len(tokens)
        return blocks

    def branch(self, rows: Sequence[int], sources: Sequence[int], lengths: Sequence[int]) -> None:
        """Rows are copied in turn, so one whose source has been written over starts empty."""
        overwritten = set()
        for row, source, length in zip(rows, sources, lengths, strict=True):
            self.length[row] = 0 if source in overwritten else self.reusable(source, length)
            if self.length[row] and source != row:
                self.tokens[row] = self.tokens[source]
                self._copies.append((source, row))
                overwritten.add(row)

    def take_copies(self) -> list[tuple[int, int]]:
        copies, self._copies = self._copies, []
        return copies


class RecurrentRowManager(RowManager):
    """A recurrent state sums up all of its row's tokens, so it serves the whole row or nothing."""

    def reusable(self, rows: ArrayLike | slice, lengths: ArrayLike) -> np.ndarray:
        return np.where(self.length[rows] == lengths, lengths, 0)  # type: ignore[index]
