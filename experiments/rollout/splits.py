"""Makes sure that what is reported as held out differs from what is trained on."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Callable, Hashable

import numpy as np

from turnax.algos.trajectory import Host
from turnax.envs import ToolEnv
from turnax.envs.gym_view import GymView
from turnax.experiments.errors import UserError
from turnax.experiments.rollout.environments import (
    FRESH_SEEDS,
    HELD_OUT,
    TRAINING_TASKS,
    TaskEnv,
    attribute,
)
from turnax.experiments.rollout.guard import EnvError, GuardedEnv

_COMPARED = 16  # prompts of each split
_STAMP = re.compile(r"((?<![\w:.-])(?=[\w:.-]*\d)[\w:.-]{8,})")

_log = logging.getLogger(__name__)


def without_overlap(
    ids: dict[str, Host], content: Callable[[str, int], Hashable]
) -> tuple[dict[str, Host], str]:
    """Drops the held-out tasks that are training tasks too, and says what the split then is."""
    trained = {content("train", i) for i in ids["train"].tolist()}
    is_new = np.array([content("eval", i) not in trained for i in ids["eval"].tolist()])
    if not is_new.any():
        return ids, FRESH_SEEDS if len(trained) == 1 else TRAINING_TASKS
    if not is_new.all():
        _log.warning("left out %d held-out tasks that are training tasks too", (~is_new).sum())
    return ids | {"eval": ids["eval"][is_new]}, HELD_OUT


def with_checked_split(source: TaskEnv, timeout: float) -> TaskEnv:
    """With its true `held_out`. It refuses an environment that ignores `split`."""
    if source.seed_is_task:
        return dataclasses.replace(source, held_out=FRESH_SEEDS)
    with GuardedEnv(source, timeout) as env:
        inner = env.call("reading it", lambda own: own.unwrapped)
        if isinstance(inner, GymView):  # its splits differ, even where the first prompts do not
            return source
        if isinstance(inner, ToolEnv):
            ids, kind = without_overlap(source.task_ids, lambda s, i: repr(inner.tasks[s][i]))
            return dataclasses.replace(source, task_ids=ids, held_out=kind)
        try:
            return dataclasses.replace(source, held_out=_by_prompts(env))
        except EnvError:  # the rollouts will count and report that
            return source


def _by_prompts(env: GuardedEnv) -> str:
    source, seen = env.source, set[int]()

    def prompt(split: str, task: int) -> int:
        """Without an id or a time of day, which would make every prompt a new one."""
        first, second = (
            env.call("reset()", lambda own: source.reset(own, split, task, seed=0))
            for _ in range(2)
        )
        pairs = itertools.zip_longest(
            *map(_STAMP.split, (first, second)) if first != second else ()
        )
        stable = (a for i, (a, b) in enumerate(pairs) if a == b or i % 2 == 0)
        return hash(first if first == second else tuple(stable))

    size = min(map(source.num_tasks, source.task_ids))
    for task in np.unique(np.linspace(0, size - 1, _COMPARED, dtype=int)).tolist():
        seen.add(trained := prompt("train", task))
        if prompt("eval", task) != trained:
            return HELD_OUT
    seen.add(prompt("train", source.num_tasks("train") - 1))
    if len(seen) == 1:
        return FRESH_SEEDS
    if not env.call("reading it", lambda own: attribute(own, "num_eval_tasks")):
        return HELD_OUT  # the splits have other task numbers, whose prompts happen to repeat
    raise UserError(
        f"{source.name} sets num_eval_tasks, but its held-out prompts are its training prompts. "
        "Make reset() read options['split'], or remove num_eval_tasks to have a fifth held out."
    )
