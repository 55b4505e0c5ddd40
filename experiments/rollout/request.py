"""Which episodes to run. Every kind of rollout takes a request and gives a `Trajectory`."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from turnax.algos.keys import environment_seed, sampling_key
from turnax.algos.policy.transformer import Variables
from turnax.algos.sizes import power_of_two
from turnax.algos.trajectory import Trajectory
from turnax.experiments.core import seeding
from turnax.experiments.tasks.episode import Episode, Start


@dataclasses.dataclass(frozen=True)
class RolloutRequest:
    split: str
    tasks: np.ndarray  # [groups] indices in the split; one may come twice
    group_size: int
    temperature: float
    seed: seeding.Seed | jax.Array  # a name, or the key that it stands for
    step: int = 0  # of RL, for rewards that follow a schedule
    repeats: np.ndarray | None = None  # how often each task came earlier in a larger request
    policy_version: str | None = None  # such as rl-3, for the weights after that step
    is_evaluation: bool = False
    with_states: bool = False
    top_tokens: int = 0  # how many of the likeliest to report with each sampled token
    may_all_fail: bool = False  # report no errors, since proposed tasks may be invalid
    task_overrides: Sequence[Any] = ()  # if any, for each group its `Start.task_override`
    fixed_starts: Sequence[Start] = ()  # if any, where the groups begin, in place of fresh starts

    def take(self, groups: np.ndarray) -> "RolloutRequest":
        """Some of the groups, with the randomness that they have here."""
        task_overrides = [self.task_overrides[i] for i in groups] if self.task_overrides else ()
        tasks, repeats = self.tasks[groups], self._repeats()[groups]
        return dataclasses.replace(
            self, tasks=tasks, repeats=repeats, task_overrides=task_overrides
        )

    def starts(self) -> list[Start]:
        task_overrides = self.task_overrides or [None] * len(self.tasks)
        groups = zip(self.tasks.tolist(), self.env_seeds().tolist(), task_overrides, strict=True)
        fresh = [Start(self.split, task, seed, self.step, (), x) for task, seed, x in groups]
        return list(self.fixed_starts or fresh)

    def env_seeds(self) -> np.ndarray:
        """Returns the `[groups]` seeds of the environment."""
        return self._for_each(_environment_seeds, self.tasks, self._repeats())

    def keys(self) -> np.ndarray:
        """Returns the `[groups, G, 2]` data of each episode's sampling key."""
        size = self.group_size
        members = self._repeats()[:, None] * size + np.arange(size)
        keys = self._for_each(_sampling_keys, np.repeat(self.tasks, size), members.ravel())
        return keys.reshape(len(self.tasks), size, -1)

    @functools.cached_property
    def key(self) -> jax.Array:
        return self.seed if isinstance(self.seed, jax.Array) else named_key(self.seed)

    def _for_each(self, derive: Callable[..., Any], *columns: np.ndarray) -> np.ndarray:
        count = len(columns[0])
        room = max(power_of_two(count), 256)  # so that other sizes seldom compile
        padded = (np.resize(column.astype(np.int32), room) for column in columns)
        return np.asarray(derive(self.key, *padded))[:count]

    def _repeats(self) -> np.ndarray:
        if self.repeats is not None:
            return self.repeats
        seen: collections.Counter[int] = collections.Counter()
        repeats = np.zeros(len(self.tasks), np.int32)
        for i, task in enumerate(self.tasks.tolist()):
            repeats[i] = seen[task]
            seen[task] += 1
        return repeats


def named_key(seed: seeding.Seed) -> jax.Array:
    return jax.random.key(seeding.integer(*seed))


RunEpisodes = Callable[[RolloutRequest], list[Episode]]  # by an agent that is already chosen


class Rollouts(Protocol):
    def __call__(self, variables: Variables, request: RolloutRequest) -> Trajectory: ...

    def close(self) -> None: ...


_environment_seeds = jax.jit(jax.vmap(environment_seed, (None, 0, 0)))
_sampling_keys = jax.jit(jax.vmap(sampling_key, (None, 0, 0)))
