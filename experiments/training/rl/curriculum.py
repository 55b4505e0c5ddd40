"""The curriculum's three modes: where its pass rates come from."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from turnax.algos import curriculum
from turnax.algos.curriculum import CurriculumState
from turnax.algos.trajectory import Trajectory
from turnax.experiments.config.schema import Config, CurriculumConfig
from turnax.experiments.core import seeding
from turnax.experiments.core.metrics import Metrics, mean
from turnax.experiments.training.rl.hooks import Hook
from turnax.experiments.training.rl.selector import TaskSelector
from turnax.experiments.training.rl.state import RLState
from turnax.experiments.training.rl.trainer import Trainer


def choose_tasks(
    config: Config, selector: TaskSelector | None, state: RLState, step: int, draw: Sequence[str]
) -> tuple[RLState, np.ndarray, Metrics]:
    seed: seeding.Seed = config.seed, "rl", step, *draw, "tasks"
    if selector is None or state.selector is None:
        return state, draw_tasks(config, state.curriculum, seed), {}
    tasks, memory, metrics = selector(state.curriculum, state.selector, step, seed)
    return dataclasses.replace(state, selector=memory), tasks, metrics


def draw_tasks(config: Config, state: CurriculumState, seed: seeding.Seed) -> np.ndarray:
    key, own = jax.random.key(seeding.integer(*seed)), config.curriculum
    if own.mode == "off":  # the rates are still kept, for the metrics
        state = CurriculumState(*(np.zeros_like(x) for x in state))  # type: ignore[arg-type]
    band, size = {"low": own.low, "high": own.high}, config.rl.tasks
    return np.asarray(curriculum.select_tasks(state, key, size=size, **band, **_weights(config)))


def _weights(config: Config) -> dict[str, float]:
    """A probe sees when a task has been forgotten. An estimate sees it only by playing the task.

    Hard tasks that are seldom played stay hard, since the others pull the policy away from them.
    They give way only in the published rule, and to evolved tasks.
    """
    own = config.curriculum
    is_probed = own.mode == "probe"
    hard, mastered = 0.25 if is_probed or config.evolution.proposals else 1.0, 0.1 * (not is_probed)
    return {
        "hard_weight": hard if own.hard_weight is None else own.hard_weight,
        "mastered_weight": mastered if own.mastered_weight is None else own.mastered_weight,
    }


def update_pass_rates(
    config: Config, state: RLState, episodes: Trajectory, *, is_first_draw: bool
) -> RLState:
    """From a training batch, unless probes measure them. Old evidence fades once a step."""
    if config.curriculum.mode == "probe":
        return state
    return _record(config, state, episodes, config.curriculum.decay if is_first_draw else 1.0)


class ProbeTasks(Hook):
    """`curriculum=probe`: measures every task's pass rate afresh before each step."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def before_rollout(self, state: RLState, step: int) -> tuple[RLState, Metrics]:
        context, tasks = self._trainer.context, np.arange(self._trainer.num_tasks)
        state, episodes = self._trainer.roll_out(state, tasks, step, ["probe"])
        return _record(context.config, state, context.score(episodes), decay=0.0), {}


def _record(config: Config, state: RLState, episodes: Trajectory, decay: float) -> RLState:
    if not episodes.has_success:  # every task then stays untried, and all are drawn alike
        return state
    size = config.rl.group_size
    columns = (x.reshape(-1, size) for x in (episodes.success, episodes.valid))
    new = curriculum.record_outcomes(state.curriculum, episodes.task[::size], *columns, decay=decay)
    return dataclasses.replace(state, curriculum=CurriculumState(*jax.device_get(new)))


def curriculum_metrics(config: CurriculumConfig, state: CurriculumState) -> Metrics:
    kinds = jax.device_get(curriculum.classify_tasks(state, low=config.low, high=config.high))
    if not (tried := ~kinds["unknown"]).any():
        return {}
    rate = mean(np.asarray(state.passes)[tried] / np.asarray(state.trials)[tried])
    shares: Metrics = {f"curriculum/{kind}": float(mask.mean()) for kind, mask in kinds.items()}
    return shares | {"curriculum/pass_rate": rate}
