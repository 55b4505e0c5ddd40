"""Runs the RL step of algos/step.py for a config, whole or a line at a time."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from turnax.algos.batch import Batch, to_tokens
from turnax.algos.curriculum import init_curriculum
from turnax.algos.keys import subkey
from turnax.algos.minibatches import Updates
from turnax.algos.policy.transformer import Variables
from turnax.algos.policy.value_head import VALUE_HEAD, init_value_head
from turnax.algos.step import (
    Draw,
    Parts,
    Report,
    RLState,
    count_sampled,
    learn,
    rl_step,
    with_advantages,
)
from turnax.algos.trajectory import Trajectory
from turnax.algos.update import TrainState
from turnax.experiments.config.parts import find_part
from turnax.experiments.config.schema import Config
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.metrics import Metrics
from turnax.experiments.core.placement import place
from turnax.experiments.models.model import Model
from turnax.experiments.runs.export import write_model
from turnax.experiments.runs.policies import split_weights
from turnax.experiments.tasks.sources import TaskSource, check_trainable
from turnax.experiments.training.devices import training_devices
from turnax.experiments.training.monitor import evaluator_of, held_out_metrics
from turnax.experiments.training.optimizer import StageOptimizer
from turnax.experiments.training.player import Player
from turnax.experiments.training.rl.advantage import open_advantages
from turnax.experiments.training.rl.compiled_steps import open_compiled_steps
from turnax.experiments.training.rl.groups import GroupPlayer, step_key
from turnax.experiments.training.rl.metrics import advantage_metrics, step_metrics, update_metrics
from turnax.experiments.training.rl.settings import curriculum_of, update_rule_of
from turnax.experiments.training.rl.sources.choice import with_sources
from turnax.experiments.training.rl.teacher import Teacher
from turnax.experiments.training.stage import check_divides, copy_weights, learner_of

_log = logging.getLogger(__name__)


class Trainer:
    """docs/library.md describes it. A call that changes the state returns the new one."""

    def __init__(self, config: Config, player: Player) -> None:
        self.config = config
        self.player = player
        self.num_tasks = player.num_tasks("train")
        self.learner = learner_of(config, player)
        self.optimizer = StageOptimizer(config, "rl", player.model, player.devices)

        self._part = part = find_part("rl", "advantage", config.algo.advantage)
        advantage, compiled_advantage = open_advantages(part, config, player.limits)
        self.teacher = None
        if part.takes("teacher_logp"):
            self.teacher = Teacher(config, player, self.learner)
            advantage = advantage.replace(teacher=self.teacher.score)
        rule, self.needs_reference = update_rule_of(config, player, part, self.optimizer.peak)
        rows = config.rl.tasks // config.rl.minibatches * config.rl.group_size
        check_divides(rows, "rl.tasks × rl.group_size / rl.minibatches", self.learner)

        self.groups = GroupPlayer(config, player, part)
        curriculum = curriculum_of(config, player.source)
        plain = Parts(curriculum, self.groups, advantage, rule, self.learner)
        self.parts, self._first_memory = with_sources(plain, config, self.groups, self.learner)
        self.compiled = open_compiled_steps(
            config, player, self.parts, compiled_advantage, self.optimizer
        )

    def init(self, weights: Variables) -> RLState:
        """Makes the first state of a loop from these weights, which it leaves intact."""
        trained, frozen = split_weights(self._place(weights))
        trained = copy_weights(trained)
        reference = copy_weights(trained) if self.needs_reference else None
        state = self.first_state(TrainState(trained, frozen, None), reference)
        opt_state = self.optimizer.init(state.train.trained)
        return state.replace(train=state.train._replace(opt_state=opt_state))

    def first_state(self, train: TrainState, reference: Variables | None) -> RLState:
        if self._part.takes("values"):
            head = self._place(init_value_head(self.player.model.arch))
            train = train._replace(trained=train.trained | head)
        return RLState(
            train=train,
            curriculum=jax.device_get(init_curriculum(self.num_tasks)),
            reference=reference and split_weights(reference)[0],
            step=np.int32(1),
            sampled=np.zeros(2, np.int64),
            memory=self._first_memory,
        )

    def steps(self, state: RLState, count: int = 1) -> tuple[RLState, list[Metrics]]:
        """Takes whole steps, as `turnax train` does, and returns the metrics of each."""
        metrics: list[Metrics] = []
        while len(metrics) < count:
            state, more, _ = self.advance(state, count - len(metrics))
            metrics += more
        return state, metrics

    def advance(self, state: RLState, most: int) -> tuple[RLState, list[Metrics], Report]:
        """Takes one step, or up to `most` in one program. Also returns the last one's report."""
        if self.compiled and self.compiled.pays:
            state, reports = self.compiled.run(state, most)
            return state, list(map(self.metrics, reports)), reports[-1]

        def timed_learn(*arguments: Any) -> tuple[RLState, Updates]:
            times.append(time.perf_counter())
            return self.parts.learn(*arguments)

        times, step = [time.perf_counter()], int(state.step)
        parts = self._parts_at(step).replace(learn=timed_learn)
        state, report = rl_step(parts, state, step_key(self.config, step))
        rollout, update = np.diff([*times, time.perf_counter()]).tolist()
        metrics = self.metrics(report) | {"time/rollout": rollout, "time/update": update}
        return state, [metrics], report

    def metrics(self, report: Report) -> Metrics:
        self._warn_unless_finite(report.fresh)
        monitored = self.parts.update_rule.monitored_token
        return step_metrics(report, self.config.rl.group_size, self.player, monitored)

    def roll_out(
        self,
        state: RLState,
        tasks: ArrayLike,
        step: int,
        seed: int | Sequence[int | str] = ("batch",),
    ) -> tuple[RLState, Trajectory]:
        """Plays a group on each training task. Another `seed` gives others in the same step."""
        key = subkey(step_key(self.config, step), *([seed] if isinstance(seed, int) else seed))
        request = self.groups.request(state.replace(step=step), tasks, key)
        episodes = self.player.roll_out(state.train.variables, request)
        return count_sampled(state, episodes), episodes

    def advantages(self, state: RLState, episodes: Trajectory) -> tuple[Batch, Metrics]:
        """Computes the advantages of the config's algorithm for these episodes."""
        size = self.config.rl.group_size
        if len(episodes.group) % size or np.ptp(episodes.group.reshape(-1, size), axis=1).any():
            raise UserError(f"episodes must come in whole groups of {size}, each on one task")
        key = step_key(self.config, int(state.step))
        batch, figures = with_advantages(self.parts, state, episodes, key)
        self._warn_unless_finite(batch)
        return batch, advantage_metrics(batch, figures)

    def batch(self, episodes: Trajectory, advantages: ArrayLike) -> Batch:
        """Makes a batch from one advantage for each episode, or for each of its turns."""
        values, (count, turns) = np.asarray(advantages, np.float32), episodes.rewards.shape
        groups = count // self.config.rl.group_size, self.config.rl.group_size
        if values.shape not in (shapes := [groups, (*groups, turns), (count,), (count, turns)]):
            raise UserError(f"advantages must have one of the shapes {shapes}, not {values.shape}")
        return Batch(episodes, to_tokens(episodes, values))

    def update(
        self, state: RLState, batch: Batch, step: int, *, learning_rate: float | None = None
    ) -> tuple[RLState, Metrics]:
        """Runs every minibatch and epoch. It reuses the memory of `state`, which is then gone.

        A `learning_rate` replaces the config's rate and schedule.
        """
        rl, count = self.config.rl, len(batch.advantages)
        if count % (rl.minibatches * rl.group_size):
            groups = count / rl.group_size
            raise UserError(f"rl.minibatches must divide a batch's {groups:g} groups")
        check_divides(count // rl.minibatches, "a minibatch", self.learner)
        if (VALUE_HEAD in state.train.trained) != (batch.values is not None):
            raise UserError("with a value head, a batch must come from the trainer's advantages()")
        parts, key = self._parts_at(step, learning_rate), step_key(self.config, step)
        state, updates = learn(parts, state, Draw(batch, batch, {}), key)
        return state.replace(step=np.int32(step + 1)), update_metrics(updates)

    def evaluate(self, state: RLState) -> Metrics:
        """Measures the verifier's success on the held-out tasks, as a run logs it."""
        variables = state.train.variables
        evaluator = evaluator_of(self.player, variables, self.config)
        return held_out_metrics(self.player, evaluator, variables)

    def save(self, state: RLState, out: str | Path) -> None:
        """Writes the policy as `turnax export` does, in a new folder."""
        write_model(self.player.model, state.train.variables, out)

    def _parts_at(self, step: int, learning_rate: float | None = None) -> Parts:
        rule = self.parts.update_rule
        if learning_rate is None:
            rule = rule.replace(optimizer=self.optimizer.at(step))
        else:
            optimizer = self.optimizer.with_rate(learning_rate)
            rule = rule.replace(optimizer=optimizer, follows_mastery=False)
        return self.parts.replace(update_rule=rule)

    def _place(self, tree: Any) -> Any:
        return place(tree, self.player.devices, self.config.shard)

    def _warn_unless_finite(self, batch: Batch) -> None:
        if not np.isfinite(batch.advantages).all():
            _log.warning("warning: %s is not finite. Does it divide by a spread of 0?", self._part)


@contextlib.contextmanager
def open_trainer(config: Config, model: Model, env: TaskSource | None) -> Iterator[Trainer]:
    """Closes the environment's instances, or stops the harness, when the block ends."""
    if config.algo.stage != "rl" or env is None:
        raise UserError("a trainer needs an environment, and an online algorithm such as grpo")
    check_trainable(env)
    with Player(config, model, env, training_devices(config)) as player:
        yield Trainer(config, player)
