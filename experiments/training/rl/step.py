"""The RL step: choose tasks, roll out, score, compute advantages, update, record."""

from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Trajectory
from turnax.algos.update import TrainState
from turnax.experiments.core.metrics import Metrics
from turnax.experiments.training.context import TrainContext
from turnax.experiments.training.rl.batches import Batch, groups_with_signal
from turnax.experiments.training.rl.curriculum import (
    ProbeTasks,
    choose_tasks,
    curriculum_metrics,
    update_pass_rates,
)
from turnax.experiments.training.rl.evolution.pool import EvolveTasks
from turnax.experiments.training.rl.hooks import Hook, Hooks
from turnax.experiments.training.rl.lag import SampleAhead, pending_episodes
from turnax.experiments.training.rl.metrics import summarise_rollouts
from turnax.experiments.training.rl.replay import Replay
from turnax.experiments.training.rl.resampling import Resample
from turnax.experiments.training.rl.selector import TaskSelector
from turnax.experiments.training.rl.state import RLState
from turnax.experiments.training.rl.trainer import Trainer
from turnax.experiments.training.rl.updates import MovingAnchor
from turnax.experiments.training.rl.verdicts import VerdictCheck
from turnax.experiments.training.stage import budget_metrics


class RLStage:
    def __init__(self, context: TrainContext) -> None:
        self._config, self._trainer = config, trainer = context.config, Trainer(context)
        self.needs_reference, self._check_verdicts = trainer.needs_reference, VerdictCheck(context)
        self._selector = TaskSelector(config, trainer.num_tasks) if config.algo.selector else None
        optional: list[Hook | Any] = [
            self.needs_reference and config.rl.kl_anchor == "phase" and MovingAnchor(config.rl),
            config.evolution.proposals and EvolveTasks(trainer),
            config.curriculum.mode == "probe" and ProbeTasks(trainer),
            config.algo.resample and Resample(config, self.collect),
            config.replay.episodes and Replay(context),
            config.rl.lag and SampleAhead(trainer, self._selector),
        ]
        self._hooks = Hooks([hook for hook in optional if hook])

    def init(self, train: TrainState, reference: Variables | None) -> RLState:
        selector = self._selector.first_state if self._selector else None
        return self._hooks.init(
            replace(self._trainer.state_of(train, reference), selector=selector)
        )

    def step(self, state: RLState, step: int) -> tuple[RLState, Metrics]:
        trainer, size, started = self._trainer, self._config.rl.group_size, perf_counter()
        state, metrics = self._hooks.before_rollout(state, step)
        state, episodes, first_batch, of_parts = self.collect(state, step)
        state, batch = self._hooks.after_rollout(state, first_batch, step)
        collected = perf_counter()

        metrics["train/groups_with_signal"] = groups_with_signal(batch, size)
        state, batch, added = self._hooks.before_update(state, batch, step)
        mastered = trainer.mastered(first_batch.episodes)
        learn = partial(trainer.update, batch=batch, step=step, mastered=mastered)
        state, update = self._hooks.around_update(step, learn, state)

        groups, summary = summarise_rollouts(
            trainer.context, episodes, first_batch, state.evolved or {}
        )
        metrics |= of_parts | added | summary | update | budget_metrics(*state.sampled)
        metrics |= curriculum_metrics(self._config.curriculum, state.curriculum)
        metrics |= {"time/rollout": collected - started, "time/update": perf_counter() - collected}
        return replace(state, groups=groups), metrics

    def collect(
        self, state: RLState, step: int, draw: int = 0
    ) -> tuple[RLState, Trajectory, Batch, Metrics]:
        """Gives the episodes as the environment scored them, and the batch to train on.

        `draw` counts the extra batches that resampling has asked for in this step.
        """
        trainer, again = self._trainer, ["again"] * draw
        if not draw and (episodes := pending_episodes(state)):
            state, chosen = state.having_sampled(episodes), Metrics()
        else:
            state, tasks, chosen = choose_tasks(self._config, self._selector, state, step, again)
            state, episodes = trainer.roll_out(state, tasks, step, [*again, "batch"])
        self._check_verdicts(scored := trainer.context.score(episodes))
        state = update_pass_rates(self._config, state, scored, is_first_draw=not draw)
        batch, estimated = trainer.advantages(state, scored, [step, *again])
        return state, episodes, batch, chosen | estimated
