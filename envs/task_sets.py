"""Generated tasks as arrays, in a training and a held-out split."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

HELD_OUT = 256
T = TypeVar("T")


def digest(*values: object) -> int:
    """Stands in for a generator, so that no library version can change the tasks."""
    return int.from_bytes(hashlib.sha256(repr(values).encode()).digest()[:8])


def pick(choices: Sequence[T], *seed: object) -> T:
    return choices[digest(*seed) % len(choices)]


def split(tasks: Iterable[Any], difficulty: int | None) -> dict[str, Any]:
    """Takes named tuples that differ in content. Held-out tasks are held out at any difficulty."""
    rows = sorted(tasks, key=lambda task: digest(*task))
    splits = {"train": rows[HELD_OUT:], "eval": rows[:HELD_OUT]}
    kept = {
        name: [task for task in own if difficulty in (None, task.difficulty)]
        for name, own in splits.items()
    }
    return {
        name: type(rows[0])(*(np.array(column, np.int32) for column in zip(*own, strict=True)))
        for name, own in kept.items()
    }
