"""Randomness named by what it is for, so that it never depends on what ran before."""

import zlib

import numpy as np
from numpy.typing import NDArray

Seed = tuple[int | str, ...]  # the run's seed, then a path such as ("rl", step, "tasks")


def generator(*seed: int | str) -> np.random.Generator:
    return np.random.default_rng(_sequence(seed))


def integer(*seed: int | str) -> int:
    """Fits an int32, and so suits any library's seed argument."""
    return int(_sequence(seed).generate_state(1)[0] >> 1)


def shuffled(size: int, start: int, count: int, seed: Seed) -> NDArray[np.int64]:
    """`count` items from `start` on, of an endless run of shuffles of `range(size)`."""
    if not count:
        return np.zeros(0, np.int64)
    epochs = range(start // size, (start + count - 1) // size + 1)
    order = np.concatenate([generator(*seed, epoch).permutation(size) for epoch in epochs])
    return order[start % size :][:count]


def fair_order(size: int) -> NDArray[np.int64]:
    """A shuffle of `range(size)` that is the same in every run, so any start of it is a sample."""
    return generator("fair order").permutation(size)


def fair_sample(size: int, most: int) -> NDArray[np.int64]:
    """Up to `most` indices among `size`. Every nth would miss tasks whose kinds come in turn."""
    return np.sort(fair_order(size)[:most])


def _sequence(seed: Seed) -> np.random.SeedSequence:
    words = [zlib.crc32(part.encode()) if isinstance(part, str) else int(part) for part in seed]
    return np.random.SeedSequence([len(words), *words])  # it would ignore trailing zeros
