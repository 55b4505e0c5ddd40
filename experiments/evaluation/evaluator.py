"""Runs a policy on the evaluation's tasks, for training and `turnax eval` alike."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from turnax.algos.trajectory import Trajectory
from turnax.experiments.config.schema import Config
from turnax.experiments.core.metrics import Metrics
from turnax.experiments.core.seeding import fair_sample
from turnax.experiments.core.statistics import Ratio
from turnax.experiments.evaluation.metrics import NotMeasured, success_metrics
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
    """Every run is evaluated on the same tasks, with random draws that come from the run's seed.

    So a run's evaluations pair up, and more seeds average out the luck of the draws.
    What the checklist asks for beyond those episodes is measured by `ChecklistEvaluator`.
    """

    def __init__(
        self, config: Config, num_tasks: int, roll_out: Callable[[RolloutRequest], Episodes]
    ) -> None:
        self._roll_out: Callable[[RolloutRequest], Episodes] = roll_out
        self.request = RolloutRequest(
            split=config.eval.split,
            tasks=fair_sample(num_tasks, config.eval.tasks),
            group_size=config.eval.samples,
            temperature=config.eval_temperature,
            seed=(config.seed, "eval"),
            is_evaluation=True,
        )

    @functools.cached_property
    def episodes(self) -> Episodes:
        return self._roll_out(self.request)

    @functools.cached_property
    def held_out(self) -> Outcomes:
        return outcomes_of(self.episodes, self.request.group_size).without_reward()

    def metrics(self, baseline: np.ndarray | None = None) -> Metrics:
        """With `by_task` of an earlier evaluation as the baseline, they hold the gain too."""
        return success_metrics(self.held_out, baseline) | {"temperature": self.request.temperature}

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
