"""The updates on one batch: epochs, minibatches, and the old and reference log-probs."""

import dataclasses
from typing import Any

import numpy as np

from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Trajectory
from turnax.algos.update import Optimizer, TrainState
from turnax.experiments.config.schema import RLConfig
from turnax.experiments.core import seeding
from turnax.experiments.core.devices import replicate
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.metrics import Metrics
from turnax.experiments.inference.scoring import Rows, trained_rows
from turnax.experiments.training.algorithm import OnlineAlgorithm
from turnax.experiments.training.context import TrainContext
from turnax.experiments.training.rl.batches import Batch
from turnax.experiments.training.rl.hooks import Hook, starts_phase
from turnax.experiments.training.rl.metrics import followed_token
from turnax.experiments.training.rl.state import RLState
from turnax.experiments.training.stage import check_divides, copy_weights, summarise_updates


class PolicyUpdater:
    def __init__(self, context: TrainContext, algorithm: OnlineAlgorithm) -> None:
        self._context, self._config, self._algorithm = context, context.config.rl, algorithm
        tasks, minibatches = self._config.tasks, self._config.minibatches
        if tasks % minibatches:
            raise UserError(f"rl.minibatches ({minibatches}) must divide rl.tasks ({tasks})")
        rows = tasks // minibatches * self._config.group_size
        check_divides(rows, "rl.tasks × rl.group_size / rl.minibatches", context)
        self._followed = followed_token(context)

    def update(
        self, state: RLState, batch: Batch, optimizer: Optimizer, step: int
    ) -> tuple[TrainState, Metrics]:
        config, learner, train = self._config, self._context.learner, state.train
        rows, temperature = self._rows(*batch), config.temperature
        groups = np.arange(len(rows.tokens)).reshape(-1, config.group_size)
        seed = self._context.config.seed, "rl", step, "order"
        epochs = [
            seeding.generator(*seed, epoch).permutation(groups).reshape(config.minibatches, -1)
            for epoch in range(config.epochs)
        ]
        rows = self._scored(rows, epochs[0], train, state.anchor or state.reference)
        updates: list[dict[str, float]] = []
        for index in np.concatenate(epochs):
            minibatch = _with_a_needed_row(rows.take(index))
            if not minibatch.targets.mask.any() and rows.targets.mask.any():
                continue
            objective = self._algorithm.objective.replace(on_policy=not updates)
            train, metrics = learner.update(train, minibatch, objective, optimizer, temperature)
            updates.append(metrics)
        # Only in the first update does the trainer have the sampler's weights.
        gaps = [(update.pop("logp_gap"), update.pop("logp_gap_max")) for update in updates]
        gap = {"analysis/logp_gap/mean": gaps[0][0], "analysis/logp_gap/max": gaps[0][1]}
        return train, summarise_updates(updates, optimizer) | gap

    def _rows(self, episodes: Trajectory, advantages: np.ndarray) -> Rows:
        turn = np.where(episodes.valid[:, None], episodes.turn, -1)
        targets = {"sampler_logp": episodes.logp, "advantages": advantages}
        if self._followed is not None:
            targets["followed"] = episodes.tokens == self._followed
        rows = trained_rows(episodes.prefix, episodes.tokens, turn, **targets)
        needed = np.asarray(advantages.any(-1)) | self._algorithm.needs_every_row
        return rows._replace(split=episodes.length.shape[1], needed=needed)

    def _scored(
        self, rows: Rows, minibatches: np.ndarray, state: TrainState, anchor: Variables | None
    ) -> Rows:
        """With the old log-probs, and the anchor's.

        The old ones are the trainer's own. The sampler's differ by rounding, which in bfloat16 is
        enough for a narrow clip to act on weights that have not moved.
        """
        learner, config = self._context.learner, self._config

        def score(variables: Variables, indices: np.ndarray) -> np.ndarray:
            logp = np.array(rows.targets.sampler_logp)  # stays where the gradient is zero anyway
            for index in indices:  # in the shapes of the updates, which then round alike
                scores = learner.score(variables, rows.take(index), config.temperature)
                logp[index] = np.where(rows.needed[index, None], scores, logp[index])
            return logp

        # The first update is on-policy, so its rows need scoring only if they come again.
        targets: dict[str, Any] = {
            "old_logp": score(state.variables, minibatches[int(config.epochs == 1) :])
        }
        if anchor is not None:  # after a resume, it is still in host memory
            weights = state.frozen | replicate(anchor, learner.devices)
            targets["ref_logp"] = score(weights, minibatches)
        return rows._replace(targets=rows.targets._replace(**targets))


class MovingAnchor(Hook):
    """`rl.kl_anchor=phase`: at each phase, the KL term's reference moves up to the policy."""

    def __init__(self, config: RLConfig) -> None:
        self._config = config

    def init(self, state: RLState) -> RLState:
        return dataclasses.replace(state, anchor=state.reference, reference=None)

    def before_rollout(self, state: RLState, step: int) -> tuple[RLState, Metrics]:
        if starts_phase(self._config, step):
            state = dataclasses.replace(state, anchor=copy_weights(state.train.trained))
        return state, {}


def _with_a_needed_row(rows: Rows) -> Rows:
    """Even a batch with no gradient measures the gap to the sampler, on one row."""
    if rows.needed.any():
        return rows
    return rows._replace(needed=np.arange(len(rows.needed)) == rows.targets.mask.any(-1).argmax())
