"""DAPO's dynamic sampling: more draws, until a batch's worth of groups has an advantage."""

from collections.abc import Callable

import numpy as np

from turnax.algos.trajectory import Trajectory
from turnax.experiments.config.schema import Config
from turnax.experiments.training.rl.batches import Batch, groups_with_signal, has_signal, join
from turnax.experiments.training.rl.hooks import Hook
from turnax.experiments.training.rl.state import RLState

Collect = Callable[[RLState, int, int], tuple[RLState, Trajectory, Batch]]


class Resample(Hook):
    def __init__(self, config: Config, collect: Collect) -> None:
        self._rl, self._most, self._collect = config.rl, config.algo.resample, collect

    def after_rollout(self, state: RLState, batch: Batch, step: int) -> tuple[RLState, Batch]:
        """If too few groups have one, the rest are masked, so that they do not dilute the loss."""
        draws, size = [batch], self._rl.group_size
        while len(draws) <= self._most and groups_with_signal(join(draws), size) < self._rl.tasks:
            state, _, draw = self._collect(state, step, len(draws))
            draws.append(draw)
        episodes, advantages = join(draws)
        signal = np.repeat(has_signal(advantages, size), size)
        rows = np.argsort(~signal, kind="stable")[: len(batch.advantages)]
        episodes = episodes.take(rows)
        if signal.any():
            episodes = episodes._replace(turn=np.where(signal[rows, None], episodes.turn, -1))
        return state, Batch(episodes, advantages[rows])
