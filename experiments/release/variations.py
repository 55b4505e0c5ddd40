"""An environment with one thing changed, for the checklist to play."""

import dataclasses
from collections.abc import Callable
from typing import Any

import gymnasium

from turnax.envs import Faults
from turnax.experiments import seeding
from turnax.experiments.config.schema import EnvConfig
from turnax.experiments.evaluation.evidence import Fault, NotMeasured
from turnax.experiments.rollout.environments import TaskEnv, TextEnv, attribute, open_environment

Rewrite = Callable[[str], str]


def own_attribute(source: TaskEnv, name: str) -> Any:
    with source.make() as env:
        return attribute(env, name)


def with_fault(source: TaskEnv, fault: Fault, chance: float) -> TaskEnv | None:
    """With that fault and no other, or None if the environment takes no injected faults."""
    if not isinstance(own_attribute(source, "faults"), Faults):
        return None

    def make() -> TextEnv:
        env = source.make()
        env.set_wrapper_attr("faults", Faults(**{fault: chance}))
        return env

    return dataclasses.replace(source, make=make, token_view=None)


def with_shuffled_tools(source: TaskEnv) -> TaskEnv:
    """One fixed order, in which no tool keeps its place."""
    if len(source.tools) < 2:
        raise NotMeasured("the environment lists fewer than two tools")
    cycle = seeding.generator("tools").permutation(len(source.tools)).tolist()
    moved = dict(zip(cycle, cycle[1:] + cycle[:1], strict=True))
    return dataclasses.replace(source, tools=[source.tools[moved[i]] for i in range(len(cycle))])


def with_rewritten(source: TaskEnv, task: Rewrite = str, observation: Rewrite = str) -> TaskEnv:
    def make() -> TextEnv:
        return _Rewritten(source.make(), task, observation)

    return dataclasses.replace(source, make=make, token_view=None)


def hardened(source: TaskEnv, config: EnvConfig) -> TaskEnv:
    """It is `source` itself if that is hardened already."""
    if not isinstance(options := own_attribute(source, "hardened"), dict):
        raise NotMeasured("the environment has no hardened variant")
    if not options:
        return source
    return open_environment(dataclasses.replace(config, options=config.options | options))


class _Rewritten(gymnasium.Wrapper[str, str, str, str]):
    def __init__(self, env: TextEnv, task: Rewrite, observation: Rewrite) -> None:
        super().__init__(env)
        self._task, self._observation = task, observation

    def reset(self, **options: Any) -> tuple[str, dict[str, Any]]:
        prompt, info = self.env.reset(**options)
        return self._task(prompt), info

    def step(self, action: str) -> Any:
        observation, *rest = self.env.step(action)
        return self._observation(observation), *rest
