"""Where a run's episodes come from: an environment, or a harness with its task files."""

from turnax.experiments.config.schema import Config
from turnax.experiments.tasks.datasets.reward_uses import check_has_reward
from turnax.experiments.tasks.environments import EnvSpec, open_env_spec
from turnax.experiments.tasks.harness import Harness, open_harness
from turnax.experiments.tasks.pools import TRAINING_TASKS
from turnax.experiments.tasks.splits import with_checked_split

TaskSource = EnvSpec | Harness


def open_environment(config: Config) -> TaskSource | None:
    """The config's `env` or `harness`, with its training and held-out tasks."""
    if config.harness:
        return open_harness(config.harness)
    if config.env is None:
        return None
    timeout = config.rollout.step_timeout
    spec = open_env_spec(config.env, timeout, config.steps)
    if spec.dataset:
        check_has_reward(config, spec.dataset.options)
    return with_checked_split(spec, timeout)


def is_scored(source: TaskSource | None) -> bool:
    """Whether there is anything to evaluate. Bare prompts have no reward and no verifier."""
    if isinstance(source, EnvSpec) and source.dataset:
        return source.dataset.is_scored
    return source is not None


def evaluated_on(config: Config, task_source: TaskSource) -> str:
    """What a success figure is measured on, in words."""
    return task_source.held_out if config.eval.split == "eval" else TRAINING_TASKS
