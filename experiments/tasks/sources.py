"""Where a run's episodes come from: an environment, or a harness with its task files."""

import logging
from collections.abc import Sequence
from pathlib import Path

from turnax.experiments.config.schema import Config, RolloutConfig
from turnax.experiments.tasks.datasets.reward_uses import check_has_reward
from turnax.experiments.tasks.datasets.splitting import split_dataset
from turnax.experiments.tasks.environments import EnvSpec, open_env_spec
from turnax.experiments.tasks.harness import Harness, open_harness
from turnax.experiments.tasks.history import data_files, history_of, inherited
from turnax.experiments.tasks.pools import TRAINING_TASKS
from turnax.experiments.tasks.splits import Needs
from turnax.experiments.tasks.survey import with_checked_split

TaskSource = EnvSpec | Harness

_log = logging.getLogger(__name__)


def open_environment(config: Config) -> TaskSource | None:
    """The config's `env` or `harness`, with its training and held-out tasks."""
    return open_source(config, run=None)


def open_source(config: Config, run: Path | None, others: Sequence[Path] = ()) -> TaskSource | None:
    """Holds out nothing that a run that has begun, or the policies of other runs, trained on."""
    if config.task_source is None:
        return None
    history = history_of(config, run)
    for other in others:
        history = history.joined(inherited(config, other))
    needs = Needs(config.eval.tasks, history, bool(data_files(config)))
    source: TaskSource
    if config.env:
        spec = open_env_spec(config.env, config.rollout.step_timeout, config.steps)
        if spec.dataset:
            check_has_reward(config, spec.dataset.options)
        source = split_environment(spec, config.rollout, needs)
    else:
        assert config.harness
        source = open_harness(config.harness, needs)
    for note in source.split.notes:
        _log.warning("note: %s", note)
    return source


def split_environment(spec: EnvSpec, rollout: RolloutConfig, needs: Needs) -> EnvSpec:
    if spec.dataset:
        return spec.with_dataset(*split_dataset(Path(spec.name), spec.dataset, needs))
    return with_checked_split(spec, rollout, needs)


def is_scored(source: TaskSource | None) -> bool:
    """Whether there is anything to evaluate. Bare prompts have no reward and no verifier."""
    if isinstance(source, EnvSpec) and source.dataset:
        return source.dataset.is_scored
    return source is not None


def evaluated_on(config: Config, task_source: TaskSource) -> str:
    """What a success figure is measured on, in words."""
    return task_source.held_out if config.eval.split == "eval" else TRAINING_TASKS
