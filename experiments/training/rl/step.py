"""The RL step: choose tasks, roll out, score, compute advantages, update, record."""

from dataclasses import replace
from time import perf_counter
from typing import Any

import jax

from turnax.algos.curriculum import init_curriculum
from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Trajectory
from turnax.algos.update import TrainState
from turnax.experiments.core import seeding
from turnax.experiments.core.metrics import Metrics
from turnax.experiments.runs.policies import split_weights
from turnax.experiments.training.algorithm import OnlineAlgorithm
from turnax.experiments.training.context import TrainContext
from turnax.experiments.training.rl.batches import Batch, groups_with_signal
from turnax.experiments.training.rl.curriculum import (
    ProbeTasks,
    choose_tasks,
    summarise_pool,
    update_pass_rates,
)
from turnax.experiments.training.rl.evolution.pool import EvolveTasks
from turnax.experiments.training.rl.hooks import Hook, Hooks
from turnax.experiments.training.rl.metrics import summarise_rollouts
from turnax.experiments.training.rl.replay import Replay
from turnax.experiments.training.rl.resampling import Resample
from turnax.experiments.training.rl.state import RLState, roll_out
from turnax.experiments.training.rl.updates import MovingAnchor, PolicyUpdater
from turnax.experiments.training.stage import budget_metrics, optimizer_at


class RLStage:
    def __init__(self, context: TrainContext) -> None:
        config = context.config
        self._context, self.needs_reference = context, config.rl.kl_coef > 0
        self._algorithm = OnlineAlgorithm(config.algo, config.rl, context.limits)
        self.updater = PolicyUpdater(context, self._algorithm)
        optional: list[Hook | Any] = [
            self.needs_reference and config.rl.kl_anchor == "phase" and MovingAnchor(config.rl),
            config.evolution.proposals and EvolveTasks(context),
            config.curriculum.mode == "probe" and ProbeTasks(context),
            config.algo.resample and Resample(config, self.collect),
            config.replay.episodes and Replay(context),
        ]
        self._hooks = Hooks([hook for hook in optional if hook])

    def init(self, train: TrainState, reference: Variables | None) -> RLState:
        state = RLState(
            train=train,
            checksum=self._context.judge.checksum if self._context.judge else None,
            curriculum=jax.device_get(init_curriculum(self._context.num_tasks("train"))),
            reference=reference and split_weights(reference)[0],
        )
        return self._hooks.init(state)

    def step(self, state: RLState, step: int) -> tuple[RLState, Metrics]:
        context, config, started = self._context, self._context.config, perf_counter()
        state, metrics = self._hooks.before_rollout(state, step)
        state, episodes, first = self.collect(state, step)
        state, batch = self._hooks.after_rollout(state, first, step)
        collected = perf_counter()

        metrics["train/groups_with_signal"] = groups_with_signal(batch, config.rl.group_size)
        state, batch, added = self._hooks.before_update(state, batch, step)
        groups, summary = summarise_rollouts(context, episodes, first, state.evolved or {})
        optimizer = optimizer_at(context, "rl", step, summary["analysis/all_pass_groups"] or 0.0)
        train, update = self.updater.update(state, batch, optimizer, step)

        metrics |= added | summary | update | budget_metrics(*state.budget)
        metrics |= summarise_pool(config.curriculum, state.curriculum)
        metrics |= {"time/rollout": collected - started, "time/update": perf_counter() - collected}
        return replace(state, train=train, groups=groups), metrics

    def collect(
        self, state: RLState, step: int, draw: int = 0
    ) -> tuple[RLState, Trajectory, Batch]:
        """Gives the episodes as the environment scored them, and the batch to train on."""
        config = self._context.config
        seed: seeding.Seed = config.seed, "rl", step, *["again"] * draw
        tasks = choose_tasks(config.curriculum, state.curriculum, config.rl.tasks, (*seed, "tasks"))
        state, episodes = roll_out(self._context, state, tasks, step, (*seed, "batch"))
        scored = self._context.score(episodes)
        state = update_pass_rates(config, state, scored, is_first_draw=not draw)
        return state, episodes, Batch(scored, self._algorithm.advantages(scored, seed))
