"""A setting's tasks as JSON, and whether a new one may join them."""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from turnax.experiments.errors import USER_CODE_ERRORS, UserError, describe
from turnax.experiments.harness.tasks import Harness
from turnax.experiments.rollout.environments import TaskEnv, attribute
from turnax.experiments.rollout.guard import GuardedEnv
from turnax.experiments.rollout.players import scripted_message
from turnax.experiments.rollout.request import Start
from turnax.experiments.rollout.text_episode import TextEpisode

_LABELS = "id", "task_id", "instance_id", "uuid"  # which name a task, and are no part of it


class Catalogue(contextlib.ExitStack):
    """A harness's tasks are JSON already. An environment offers them through its attributes."""

    def __init__(self, setting: TaskEnv | Harness, identity: Sequence[str], timeout: float) -> None:
        super().__init__()
        self._setting, self._identity = setting, identity
        self._env = (
            self.enter_context(GuardedEnv(setting, timeout))
            if isinstance(setting, TaskEnv)
            else None
        )
        if isinstance(setting, TaskEnv) and (setting.seed_is_task or not self._own("get_task")):
            self.close()
            raise UserError(
                f"evolving the tasks of {setting.name} needs its num_tasks and get_task"
            )
        self.mutate: Callable[[Any, np.random.Generator], Any] | None = self._own("mutate_task")
        held_out = [self.task("eval", i) for i in range(setting.num_tasks("eval"))]
        if unknown := [
            x for x in identity if not any(isinstance(t, dict) and x in t for t in held_out)
        ]:
            raise UserError(f"evolution.identity names {unknown[0]!r}, which is no field of a task")
        reserved = self._own("reserved_tasks") or list
        self.held_out = frozenset(map(self.key, held_out + reserved()))

    def task(self, split: str, index: int) -> Any:
        if isinstance(self._setting, Harness):
            return self._setting.tasks[split][index]
        try:
            return _as_json(self._own("get_task")(split, int(self._setting.task_ids[split][index])))
        except USER_CODE_ERRORS as error:
            raise UserError(
                f"get_task of {self._setting.name} failed: {describe(error)}"
            ) from error

    def checked(self, proposal: Any, parent: Any) -> Any:
        """The proposal as plain JSON. It raises if that is no task."""
        task = _as_json(proposal)
        if check := self._own("check_task"):
            check(task)
        elif _outline(task) != _outline(parent):
            raise ValueError(f"it has {_outline(task)}, and its parent {_outline(parent)}")
        self.key(task)
        return task

    def key(self, task: Any) -> str:
        """Equal for tasks that differ only in case, spacing or the order of their keys."""
        if isinstance(task, dict) and self._identity:
            task = [task.get(name) for name in self._identity]
        elif own := self._own("task_key"):
            task = own(task)
        elif isinstance(task, dict):
            task = {name: value for name, value in task.items() if name not in _LABELS}
        return json.dumps(_normal(task), sort_keys=True)

    def is_solved_by(self, demonstrator: str | None, start: Start, max_turns: int) -> bool:
        if not (self._env and isinstance(self._setting, TaskEnv)):
            return False
        if demonstrator is None or demonstrator not in self._setting.demonstrators:
            return False
        rng = np.random.default_rng(start.seed)
        episode = TextEpisode(self._env, start, max_turns)
        with contextlib.suppress(UserError):  # the task may be what broke the demonstrator
            while episode.end is None:
                episode.say(scripted_message(self._env, demonstrator, rng), 0, 0)
        return episode.end is not None and episode.success

    def _own(self, name: str) -> Any:
        return attribute(self._env.env, name) if self._env and self._env.env else None


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, allow_nan=False, default=lambda x: x.tolist()))


def _outline(task: Any) -> Any:
    def kind(value: Any) -> str:
        return "number" if type(value) in (int, float) else type(value).__name__

    return {key: kind(x) for key, x in task.items()} if isinstance(task, dict) else kind(task)


def _normal(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _normal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_normal(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return " ".join(value.casefold().split()) if isinstance(value, str) else value
