"""An environment that counts its tasks within a split, and never trains on a held-out one."""

from collections.abc import Callable
from typing import Any

import gymnasium

from turnax.experiments.core import seeding
from turnax.experiments.core.errors import UserError
from turnax.experiments.tasks.identity import Key
from turnax.experiments.tasks.pools import Split

TextEnv = gymnasium.Env[str, str]
Reset = tuple[str, Any]  # a prompt and its info
KeyOfReset = Callable[[TextEnv, str, int, Reset], Key]  # given the side and the id too

REPLACED = "replaced_task"  # in the info of a reset, and then among the episode's metrics
_MOST_STAND_INS = 256


class SplitEnv(gymnasium.Wrapper[str, str, str, str]):
    def __init__(self, env: TextEnv, name: str, split: Split, seed_is_task: bool) -> None:
        super().__init__(env)
        self._name, self._seed_is_task = name, seed_is_task
        self.task_split = split
        self.key_of_reset: KeyOfReset | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        """A training task that proves to be held out gives way to another, always the same."""
        options = {"split": "train", **(options or {})}
        side, index, split = options["split"], options.get("task", 0), self.task_split
        task = int(split.ids[side][index])
        result = self._reset(task, seed, options)
        is_evolved = "content" in options
        if side != "train" or is_evolved or split.played is None or self.key_of_reset is None:
            return result
        for attempt in range(_MOST_STAND_INS):
            if (key := self.key_of_reset(self.env, side, task, result)) not in split.avoided:
                split.played.add(key)
                prompt, info = result
                return prompt, {**(info or {}), REPLACED: attempt > 0}
            task = int(seeding.generator("stand-in", index, attempt).choice(split.ids[side]))
            result = self.reset_to(task, seed, options)
        raise UserError(f"nearly every training task of {self._name} is also a held-out task")

    def reset_to(self, task: int, seed: int | None, options: dict[str, Any]) -> Reset:
        """`task` is the environment's own number for it."""
        return self._reset(task, task_seed(task) if self._seed_is_task else seed, options)

    def _reset(self, task: int, seed: int | None, options: dict[str, Any]) -> Reset:
        result = self.env.reset(seed=seed, options=options | {"task": task})
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], str)):
            raise UserError(
                f"{self._name} is not a text environment: reset() must give (str, info)"
            )
        return result


def task_seed(task: int) -> int:
    """The seed that stands for a task, in an environment that draws its task from the seed."""
    return seeding.integer("task", task)
