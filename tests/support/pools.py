"""Environments with many ids for few tasks, and other ways to hide that two tasks are one."""

import uuid
import zlib

import gymnasium

from turnax.envs import AnyText

PLAYED = {"train": set(), "eval": set()}  # the maps on which a turn has been played
RESETS = []


def map_of(task, maps):
    return zlib.crc32(str(task).encode()) % maps


class Maps(gymnasium.Env):
    """`shown` is what its prompt has beside the map, or in place of it."""

    action_space = observation_space = AnyText()

    def __init__(self, ids=20_000, maps=50, eval_ids=None, shown="map", key=False):
        self.num_tasks, self.num_eval_tasks = ids, eval_ids
        self.maps, self.shown, self.key = maps, shown, key

    def reset(self, *, seed=None, options=None):
        self.split, task = options["split"], options["task"]
        RESETS.append(task)
        if self.num_eval_tasks and self.split == "eval":
            task += self.num_tasks
        self.map = map_of(seed if self.shown == "seeded" else task, self.maps)
        prompts = {
            "id": f"{task}: {self.map}",
            "stamp": f"{self.map} {uuid.uuid4() if self.shown == 'stamp' else ''}",
            "nothing": "go",
        }
        return prompts.get(self.shown, str(self.map)), {"task_key": self.map} if self.key else {}

    def step(self, action):
        PLAYED[self.split].add(self.map)
        return "", float(action[:1].isascii()), True, False, {"success": self.map % 4 == 0}


class InTurn(gymnasium.Env):
    """Four kinds of task come in turn, and one of them always succeeds."""

    action_space = observation_space = AnyText()
    num_tasks = num_eval_tasks = 1024

    def reset(self, *, seed=None, options=None):
        self.task = options["task"]
        return f"{options['split']} {self.task}", {}

    def step(self, action):
        return "", 0.0, True, False, {"success": self.task % 4 == 0}


def right(completions, **_):
    return [False] * len(completions)
