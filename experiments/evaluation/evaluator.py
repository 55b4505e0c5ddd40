"""Runs a policy on the evaluation's tasks, for training and `turnax eval` alike."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, TypeVar

from turnax.algos.trajectory import Trajectory
from turnax.experiments.config.schema import EvalConfig
from turnax.experiments.core.statistics import Ratio, evenly_spaced
from turnax.experiments.evaluation.metrics import NotMeasured
from turnax.experiments.rollout.outcomes import Outcomes, outcomes_of
from turnax.experiments.rollout.request import RolloutRequest
from turnax.experiments.tasks.episode import Episode

Fault = Literal["empty", "timeout", "permission", "stale"]
Change = Literal[
    "shuffled_tools", "reordered_fields", "reworded_observations", "reworded_tasks", "hardened"
]
Episodes = TypeVar("Episodes", Trajectory, Sequence[Episode])
_LATER = "turnax eval measures it"


class Evaluator(Generic[Episodes]):
    """Every evaluation of every run meets the same tasks with the same seeds, so they pair up.

    What the checklist asks for beyond those episodes is measured by `ChecklistEvaluator`.
    """

    def __init__(
        self, config: EvalConfig, num_tasks: int, roll_out: Callable[[RolloutRequest], Episodes]
    ) -> None:
        tasks, samples = evenly_spaced(num_tasks, config.tasks), config.samples
        self._roll_out: Callable[[RolloutRequest], Episodes] = roll_out
        self.request = RolloutRequest(
            config.split, tasks, samples, config.temperature, ("eval",), is_evaluation=True
        )

    @functools.cached_property
    def episodes(self) -> Episodes:
        return self._roll_out(self.request)

    @functools.cached_property
    def held_out(self) -> Outcomes:
        return outcomes_of(self.episodes, self.request.group_size).without_reward()

    def sample(self, request: RolloutRequest, samples: int, temperature: float) -> Outcomes:
        """Several samples on each of the request's tasks, as pass@k needs."""
        request = dataclasses.replace(request, group_size=samples, temperature=temperature)
        return outcomes_of(self._roll_out(request), samples).without_reward()

    def sampled(self) -> Outcomes:
        """The checklist's own samples."""
        raise NotMeasured(_LATER)

    def faulty(self, fault: Fault) -> Outcomes:
        """Episodes of which some may have met the fault."""
        return self.held_out

    def changed(self, change: Change) -> tuple[Outcomes, Outcomes]:
        """The same tasks and seeds, without the change and with it."""
        raise NotMeasured(_LATER)

    def general_loss(self) -> Ratio:
        """Nats and tokens, for each general conversation."""
        raise NotMeasured(_LATER)

    def initial(self) -> "Evaluator[Any]":
        """Of the model that training began with."""
        raise NotMeasured(_LATER)
