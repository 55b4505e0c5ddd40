"""Keeps the books of a pool of KV slots, as a CPU uses.

Contexts on one device that have equal tokens share their slots, so a group's prompt is computed
once, and so is every turn on which its members agree.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from turnax.experiments.inference.contexts import Block, CacheManager

SPARE_SLOTS = 512  # for the drafts and the padding of a decoding pass


class PoolManager(CacheManager):
    def __init__(self, rows: int, max_tokens: int, devices: int) -> None:
        super().__init__(rows, max_tokens, devices)
        self.capacity += SPARE_SLOTS
        self._free: list[np.ndarray] | None = None  # each device's slots, found when needed

    def set_lengths(self, rows: Sequence[int], lengths: ArrayLike) -> None:
        """Also frees the slots that no row reads any longer."""
        super().set_lengths(rows, lengths)
        self._free = None

    def branch(self, rows: Sequence[int], sources: Sequence[int], lengths: Sequence[int]) -> None:
        self.slots[rows] = self.slots[sources]
        self.tokens[rows] = self.tokens[sources]
        self.set_lengths(rows, lengths)

    def free_slots(self) -> np.ndarray:
        """Lists one device's after another's, padded. Whoever takes some calls `set_lengths`."""
        padded = np.zeros((self.devices, self.capacity), np.int32)
        for of_device, free in zip(padded, self._free_by_device(), strict=True):
            of_device[: len(free)] = free
        return padded.ravel()

    def allocate(self, new: Mapping[int, Sequence[int]], width: int) -> list[list[Block]]:
        free = self._free_by_device()
        blocks = []
        for device in range(self.devices):
            own = {row: x for row, x in new.items() if row // self.rows_per_device == device}
            wanted = sum(map(len, own.values()))
            blocks.append(self._allocate_on_device(own, width, free[device][:wanted].tolist()))
            taken = sum(len(block.tokens) for block in blocks[-1])
            free[device] = free[device][taken:]
            self.computed_tokens += taken
        return blocks

    def _allocate_on_device(
        self, new: Mapping[int, Sequence[int]], width: int, free: list[int]
    ) -> list[Block]:
        """Equal tokens that follow one slot get the same slots. Others take the next free ones."""
        blocks = []
        known: dict[tuple[int, tuple[int, ...]], list[int]] = {}
        taken = 0
        for row, tokens in new.items():
            start = int(self.length[row])
            slots = [int(self.slots[row, start - 1]) if start else -1]
            for offset in range(0, len(tokens), width):
                part = tuple(tokens[offset : offset + width])
                key = slots[-1], part
                if key not in known:
                    known[key] = free[taken : taken + len(part)]
                    taken += len(part)
                    blocks.append(Block(row, start + offset, part))
                slots += known[key]
            end = start + len(tokens)
            self.tokens[row, start:end] = tokens
            self.slots[row, start:end] = slots[1:]
            self.length[row] = end
        return blocks

    def _free_by_device(self) -> list[np.ndarray]:
        if self._free is None:
            self._free = [self._find_free(device) for device in range(self.devices)]
        return self._free

    def _find_free(self, device: int) -> np.ndarray:
        rows = slice(device * self.rows_per_device, (device + 1) * self.rows_per_device)
        longest = self.length[rows].max()
        is_read = np.arange(longest) < self.length[rows, None]
        is_free = np.ones(self.capacity, bool)
        is_free[self.slots[rows, :longest][is_read]] = False
        return np.flatnonzero(is_free)
