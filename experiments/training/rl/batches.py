"""The batches of an RL step: episodes, and what each of their tokens is trained towards."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from turnax.algos.trajectory import Trajectory, concatenate
from turnax.experiments.core.metrics import mean


class Batch(NamedTuple):
    """The arrays have the shape of `episodes.tokens`, and are 0 where no token is trained."""

    episodes: Trajectory
    advantages: np.ndarray
    values: np.ndarray | None = None  # the value head's, if there is one ...
    returns: np.ndarray | None = None  # ... and what it should have said

    def take(self, index: np.ndarray) -> "Batch":
        arrays: Any = (None if x is None else x[index] for x in self[1:])
        return Batch(self.episodes.take(index), *arrays)


def to_tokens(episodes: Trajectory, values: np.ndarray) -> np.ndarray:
    """From a number for each episode, or for each of its turns, to one for each sampled token."""
    values = values.reshape(len(episodes.task), -1)
    per_token = np.take_along_axis(values, episodes.turn.clip(0, values.shape[1] - 1), axis=1)
    return np.where((episodes.turn >= 0) & episodes.valid[:, None], per_token, 0)


def join(batches: Sequence[Batch]) -> Batch:
    episodes = concatenate([batch.episodes for batch in batches])

    def joined(*arrays: Any) -> Any:
        result = np.zeros_like(episodes.logp)  # whose layout may not be any batch's
        pairs = zip(batches, arrays, strict=True)
        result[episodes.turn >= 0] = np.concatenate([x[b.episodes.turn >= 0] for b, x in pairs])
        return result

    return Batch(episodes, *jax.tree.map(joined, *(batch[1:] for batch in batches)))


def has_signal(advantages: np.ndarray, group_size: int) -> np.ndarray:
    return np.asarray(advantages.reshape(len(advantages) // group_size, -1).any(-1))


def groups_with_signal(batch: Batch, group_size: int) -> int:
    return int(has_signal(batch.advantages, group_size).sum())


def mastered_share(episodes: Trajectory, group_size: int, signal: str) -> float:
    """The chance that two episodes on one task both pass, and neither is paid more.

    It counts pairs, since the share of whole groups that pass would depend on their size. It reads
    no advantage, so it is the same for every algorithm.
    """
    paid = episodes.returns if signal == "reward" else episodes.success
    paid, success, valid = (
        x.reshape(-1, group_size) for x in (paid, episodes.success, episodes.valid)
    )
    first, second = np.triu_indices(group_size, 1)
    are_mastered = success[:, first] & success[:, second] & (paid[:, first] == paid[:, second])
    return mean(are_mastered[valid[:, first] & valid[:, second]]) or 0.0
