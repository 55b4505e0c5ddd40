"""The built-in environments, by name and by gymnasium id."""

import dataclasses
import functools
from typing import Any, Protocol

import gymnasium

from turnax.envs.declaration import Environment
from turnax.envs.game import Game
from turnax.envs.gym_view import GymView
from turnax.envs.ops import Ops
from turnax.envs.rewards import Reward, as_reward
from turnax.envs.shop import Shop
from turnax.envs.sop import Sop


class Options(Protocol):
    """A frozen dataclass of an environment's settings."""

    def declare(self) -> Environment: ...

    def __hash__(self) -> int: ...


BUILT_IN: dict[str, type[Options]] = {"game": Game, "sop": Sop, "shop": Shop, "ops": Ops}


def make(name: str, **options: Any) -> gymnasium.Env[str, str]:
    """The gymnasium view of a built-in environment. `reward` may be a `Reward` of your own."""
    if name not in BUILT_IN:
        raise ValueError(f"no built-in environment is named {name!r}: use {', '.join(BUILT_IN)}")
    own = as_reward(options.pop("reward")) if callable(options.get("reward")) else None
    return GymView(declare(BUILT_IN[name](**options), own))


@functools.cache  # equal settings give one object, and so share their compiled functions
def declare(options: Options, reward: Reward | None = None) -> Environment:
    env = options.declare()
    return dataclasses.replace(env, reward=reward) if reward else env


def gymnasium_id(name: str) -> str:
    return f"turnax/{name.capitalize()}-v0"


def register() -> None:
    for name in BUILT_IN:
        gymnasium.register(gymnasium_id(name), f"{__name__}:make", kwargs={"name": name})
