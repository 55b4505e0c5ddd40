"""Calls reward functions that were written for TRL or for verl, as those libraries do."""

import collections
import copy
import dataclasses
import functools
import inspect
import math
import numbers
import reprlib
import types
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from turnax.algos.trajectory import LARGEST_REWARD
from turnax.experiments.core.errors import UserError, suggestion
from turnax.experiments.core.plugins import load_function, parameters
from turnax.experiments.tasks.datasets.completions import Completion
from turnax.experiments.tasks.datasets.rows import Row

_VERL = "data_source", "solution_str", "ground_truth", "extra_info"


class Score(NamedTuple):
    value: float | None  # None if the function does not apply
    metrics: dict[str, float]


@dataclasses.dataclass(frozen=True)
class RewardFunction:
    name: str
    function: Callable[..., Any]

    @classmethod
    def load(cls, spec: str) -> "RewardFunction":
        return cls(spec.rpartition(":")[2], load_function(spec))

    @functools.cached_property
    def takes_batches(self) -> bool:
        """If not, it is called once for each completion, as verl calls `compute_score`."""
        return "solution_strs" in parameters(self.function) or not self._is_verls

    def __call__(
        self, batch: Sequence[Completion], step: int, steps: int
    ) -> list[Score] | Awaitable[list[Score]]:
        """Makes one call. A `UserError` says that the function does not fit the data."""
        logged = collections.defaultdict[str, list[float]](list)
        result = self._call(self._inputs(batch, step, steps, logged), batch[0].row)

        async def when_ready() -> list[Score]:
            return self._scores(await result, len(batch), logged)

        if inspect.isawaitable(result):
            return when_ready()
        return self._scores(result, len(batch), logged)

    def _inputs(
        self, batch: Sequence[Completion], step: int, steps: int, logged: dict[str, list[float]]
    ) -> dict[str, Any]:
        if not self.takes_batches:
            (one,) = batch
            return self._verl_inputs(one)
        if "solution_strs" in parameters(self.function):
            each = [self._verl_inputs(one) for one in batch]
            return {f"{name}s": [own[name] for own in each] for name in _VERL}
        return _trl_inputs(batch) | {
            "trainer_state": types.SimpleNamespace(global_step=max(step - 1, 0), max_steps=steps),
            "log_extra": lambda *_, **__: None,
            "log_metric": lambda name, value: logged[name].append(float(value)),
        }

    def _scores(self, result: Any, count: int, logged: dict[str, list[float]]) -> list[Score]:
        results = result if self.takes_batches else [result]
        results = results.tolist() if hasattr(results, "tolist") else results
        if not (isinstance(results, list | tuple) and len(results) == count):
            wanted = f"a list with a number for each of its {count} completions"
            raise UserError(f"{self.name} must return {wanted}, not {reprlib.repr(results)}")
        shared = {str(name): sum(values) / len(values) for name, values in logged.items()}
        return [self._score(result, shared) for result in results]

    @property
    def _is_verls(self) -> bool:
        named = parameters(self.function).keys()
        is_trls = named & {"prompts", "completions", "completion_ids"}
        is_named = getattr(self.function, "__name__", "") == "compute_score"
        return not is_trls and (is_named or bool(named & {"solution_str", "ground_truth"}))

    def _verl_inputs(self, one: Completion) -> dict[str, Any]:
        columns = copy.deepcopy(one.row.columns)
        model = columns.get("reward_model")
        truth = (
            model.get("ground_truth") if isinstance(model, dict) else columns.get("ground_truth")
        )
        if truth is None and not (isinstance(model, dict) and "ground_truth" in model):
            raise UserError(f"{one.row.where} has no reward_model.ground_truth for {self.name}")
        inputs = {
            "data_source": columns.get("data_source"),
            "solution_str": one.decoded,
            "ground_truth": truth,
            "extra_info": (columns.get("extra_info") or {}) | _added_by_verl(one),
        }
        # The functions for single datasets take these two first, under names of their own.
        first = list(parameters(self.function))[:2]
        if first and first[0].removesuffix("s") not in _VERL:
            inputs |= dict(zip(first, (one.decoded, truth), strict=False))
        return inputs

    def _call(self, inputs: Mapping[str, Any], row: Row) -> Any:
        named, every = parameters(self.function), inspect.signature(self.function).parameters
        for name in (x for x in named if x not in inputs and named[x].default is named[x].empty):
            hint = suggestion(name, inputs)
            raise UserError(
                f"{self.name} takes {name!r}, and {row.where} has no such column. {hint}"
            )
        takes_all = any(x.kind == x.VAR_KEYWORD for x in every.values())
        return self.function(**{x: inputs[x] for x in inputs if takes_all or x in named})

    def _score(self, result: Any, metrics: dict[str, float]) -> Score:
        if isinstance(result, Mapping) and "score" in result:
            own = {str(key): _plain(x) for key, x in result.items() if key != "score"}
            metrics = metrics | {k: float(x) for k, x in own.items() if isinstance(x, numbers.Real)}
            result = result["score"]
        if (value := _plain(result)) is not None and not isinstance(value, numbers.Real):
            raise UserError(f"{self.name} must give numbers or None, not {reprlib.repr(result)}")
        if value is None or math.isnan(value):
            return Score(None, metrics)
        if not abs(float(value)) < LARGEST_REWARD:
            raise ValueError(f"the reward is {value}")
        return Score(float(value), metrics)


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def _added_by_verl(one: Completion) -> dict[str, Any]:
    """The keys that verl's agent loops put in `extra_info`. No tool or user gives rewards here."""
    turns = sum(message["role"] == "assistant" for message in one.messages)
    added = {"num_turns": 2 * turns, "rollout_reward_scores": {}}  # each turn and its prompt
    return added | {"turn_scores": [], "tool_rewards": []} if one.has_tools else added


def _trl_inputs(batch: Sequence[Completion]) -> dict[str, Any]:
    """Copies, so that one function cannot change what the next one gets."""
    inputs = {name: [one.row.columns[name] for one in batch] for name in batch[0].row.columns}
    inputs["prompts"] = [one.row.prompt for one in batch]
    inputs["completions"] = [x.text if isinstance(x.row.prompt, str) else x.messages for x in batch]
    inputs["completion_ids"] = [one.ids for one in batch]
    return {name: [copy.deepcopy(x) for x in values] for name, values in inputs.items()}
