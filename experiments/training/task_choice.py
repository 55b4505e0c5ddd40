"""The curriculum's three modes: where its pass rates come from."""

import jax
import numpy as np

from turnax.algos import curriculum
from turnax.algos.curriculum import CurriculumState
from turnax.algos.trajectory import Host, Trajectory
from turnax.experiments import seeding
from turnax.experiments.config.schema import CurriculumConfig
from turnax.experiments.rollout.summary import Metrics, mean


def choose_tasks(
    config: CurriculumConfig, state: CurriculumState, size: int, seed: seeding.Seed
) -> Host:
    key = jax.random.key(seeding.integer(*seed))
    weights = {"low": config.low, "high": config.high, "hard_weight": config.hard_weight}
    weights["mastered_weight"] = _mastered_weight(config)
    if config.mode == "off":  # the rates are still kept, for the metrics
        state = CurriculumState(*(np.zeros_like(x) for x in state))  # type: ignore[arg-type]
    return np.asarray(curriculum.select_tasks(state, key, size=size, **weights))


def _mastered_weight(config: CurriculumConfig) -> float:
    """A probe sees when a task has been forgotten. An estimate sees it only by playing the task."""
    if config.mastered_weight is not None:
        return config.mastered_weight
    return 0.0 if config.mode == "probe" else 0.1


def remember(
    state: CurriculumState, episodes: Trajectory, group_size: int, decay: float
) -> CurriculumState:
    success, valid = (x.reshape(-1, group_size) for x in (episodes.success, episodes.valid))
    new = curriculum.record_outcomes(
        state, episodes.task[::group_size], success, valid, decay=decay
    )
    return CurriculumState(*jax.device_get(new))


def summarise_pool(config: CurriculumConfig, state: CurriculumState) -> Metrics:
    kinds = jax.device_get(curriculum.classify_tasks(state, low=config.low, high=config.high))
    tried = ~kinds["unknown"]
    rate = mean(np.asarray(state.passes)[tried] / np.asarray(state.trials)[tried])
    shares: Metrics = {f"curriculum/{kind}": float(mask.mean()) for kind, mask in kinds.items()}
    return shares | {"curriculum/pass_rate": rate}
