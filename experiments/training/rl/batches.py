"""The batches of an RL step: episodes with their advantages."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from turnax.algos.trajectory import Trajectory, concatenate


class Batch(NamedTuple):
    episodes: Trajectory
    advantages: np.ndarray  # of each token


def join(batches: Sequence[Batch]) -> Batch:
    episodes = concatenate([batch.episodes for batch in batches])
    advantages = np.zeros_like(episodes.logp)  # whose layout may not be any batch's
    advantages[episodes.turn >= 0] = np.concatenate([a[e.turn >= 0] for e, a in batches])
    return Batch(episodes, advantages)


def has_signal(advantages: np.ndarray, group_size: int) -> np.ndarray:
    return np.asarray(advantages.reshape(len(advantages) // group_size, -1).any(-1))


def groups_with_signal(batch: Batch, group_size: int) -> int:
    return int(has_signal(batch.advantages, group_size).sum())
