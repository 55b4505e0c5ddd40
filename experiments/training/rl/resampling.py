"""DAPO's dynamic sampling: more draws, until a batch's worth of groups has an advantage."""

from collections.abc import Callable

import numpy as np

from turnax.algos.trajectory import Trajectory
from turnax.experiments.config.schema import Config
from turnax.experiments.core.metrics import Metrics
from turnax.experiments.training.rl.batches import Batch, groups_with_signal, has_signal, join
from turnax.experiments.training.rl.hooks import Hook
from turnax.experiments.training.rl.state import RLState

Collect = Callable[[RLState, int, int], tuple[RLState, Trajectory, Batch, Metrics]]


class Resample(Hook):
    def __init__(self, config: Config, collect: Collect) -> None:
        self._rl, self._max_resamples, self._collect = config.rl, config.algo.resample, collect

    def after_rollout(self, state: RLState, batch: Batch, step: int) -> tuple[RLState, Batch]:
        """If too few groups have one, the rest are masked, so that they do not dilute the loss."""
        draws, size = [batch], self._rl.group_size
        while (
            len(draws) <= self._max_resamples
            and groups_with_signal(join(draws), size) < self._rl.tasks
        ):
            state, _, draw, _ = self._collect(state, step, len(draws))
            draws.append(draw)
        signal = np.repeat(has_signal((every := join(draws)).advantages, size), size)
        rows = np.argsort(~signal, kind="stable")[: len(batch.advantages)]
        kept = every.take(rows)
        turn = np.where(signal[rows, None] | ~signal.any(), kept.episodes.turn, -1)
        return state, kept._replace(episodes=kept.episodes._replace(turn=turn))
