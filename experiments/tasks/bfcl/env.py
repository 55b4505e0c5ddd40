"""A BFCL category as an environment, in which a user makes several requests in turn."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic.dataclasses import dataclass

from turnax.envs.options import RULES
from turnax.envs.text_env import BaseEnv
from turnax.envs.turns import parse_turn
from turnax.experiments.config.schema import EnvConfig, Name
from turnax.experiments.tasks.adapters.options import read_options
from turnax.experiments.tasks.adapters.specs import read_spec
from turnax.experiments.tasks.bfcl.back_ends import BackEnds
from turnax.experiments.tasks.bfcl.dataset import Call, Request, Task, find_package, read_tasks
from turnax.experiments.tasks.environments import EnvSpec

MOST_STEPS = 20  # messages with calls, for one request


@dataclass(frozen=True, kw_only=True, config=RULES)
class BFCLOptions:
    bfcl_folder: Name | None = None


def open_env(config: EnvConfig, timeout: float, steps: int) -> EnvSpec:
    options = read_options(config, BFCLOptions)
    package = find_package(options.as_dataclass(BFCLOptions).bfcl_folder)
    tasks = read_tasks(package, config.name.partition("/")[2])
    spec = read_spec(functools.partial(BFCL, tasks), options, timeout)
    tool_sets = [request.tools for task in tasks for request in task.requests]
    distinct = {tuple(map(id, tools)): tools for tools in tool_sets}
    return dataclasses.replace(spec, tool_sets=list(distinct.values()), answers_each_call=True)


class BFCL(BaseEnv):
    """A message with no call ends the agent's answer to a request, which is then checked."""

    num_eval_tasks = None

    def __init__(self, tasks: Sequence[Task]) -> None:
        super().__init__()
        self._tasks = tasks
        self.num_tasks = len(tasks)
        self.max_turns = (MOST_STEPS + 1) * max(len(task.requests) for task in tasks)
        self.demonstrators = {"expert": self._make_the_reference_calls}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        _, number, _ = self.choose(seed, options)
        self._task = task = self._tasks[number]
        self._played, self._reference = BackEnds(task), BackEnds(task)
        self._answered = 0  # requests
        self._steps = 0  # on the one under way
        self._passed = 0  # requests that needed calls
        key = [list(task.back_ends.values()), [request.text for request in task.requests]]
        return self._request.text, {"task_key": key, "tools": self._request.tools}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """The reward is the share of the requests that were met, and success is all of them."""
        turn = parse_turn(action, schemas=self._request.tools)
        if calls := [Call(call.name, call.arguments) for call in turn.calls]:
            results = [
                {"role": "tool", "name": call.name, "content": self._played.call(call)}
                for call in calls
            ]
            self._steps += 1
            observation = "\n".join(result["content"] for result in results)
            return observation, 0.0, self._steps > MOST_STEPS, False, self._info(results)

        needs_calls = bool(self._request.reference)
        if needs_calls and not self._has_met_the_request():
            return "", 0.0, True, False, self._info([])
        self._passed += needs_calls
        self._answered += 1
        self._steps = 0
        reward = needs_calls / self._requests_with_calls
        if self._answered == len(self._task.requests):
            return "", reward, True, False, self._info([])
        info = self._info([]) | {"tools": self._request.tools}
        return self._request.text, reward, False, False, info

    @property
    def _request(self) -> Request:
        return self._task.requests[self._answered]

    @property
    def _requests_with_calls(self) -> int:
        return max(sum(bool(request.reference) for request in self._task.requests), 1)

    def _has_met_the_request(self) -> bool:
        expected = [self._reference.call(call) for call in self._request.reference]
        has_state = self._played.has_state_of(self._reference)
        return self._steps > 0 and has_state and self._played.has_given(expected)

    def _info(self, results: list[dict[str, Any]]) -> dict[str, Any]:
        metrics = {
            "calls": len(self._played.results),
            "parts_right": self._passed / self._requests_with_calls,
        }
        success = self._answered == len(self._task.requests)
        return {"success": success, "metrics": metrics, "tool_results": results}

    def _make_the_reference_calls(self, rng: np.random.Generator) -> str:
        """Makes one in each message, unless there are more than a request may have messages."""
        reference = self._request.reference
        at_once = math.ceil(len(reference) / MOST_STEPS)
        if not (calls := reference[self._steps * at_once :][:at_once]):
            return "Done." if reference else "I cannot do that yet."
        named = self._played.named_arguments
        return "\n".join(json.dumps({"name": x.name, "arguments": named(x)}) for x in calls)
