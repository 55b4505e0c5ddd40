"""What the checklist may ask about a policy."""

from typing import Literal

from turnax.experiments.evaluation.intervals import Ratio
from turnax.experiments.rollout.summary import Outcomes

Fault = Literal["empty", "timeout", "permission", "stale"]
Change = Literal[
    "shuffled_tools", "reordered_fields", "reworded_observations", "reworded_tasks", "hardened"
]


class NotMeasured(Exception):
    """The message says why, and what would make it measurable."""


class Evidence:
    """The held-out episodes alone, as a run has them. A subclass can play more when asked."""

    def __init__(self, outcomes: Outcomes) -> None:
        self._outcomes = outcomes.without_reward()

    def held_out(self) -> Outcomes:
        return self._outcomes

    def sampled(self) -> Outcomes:
        """Several samples on each task."""
        raise NotMeasured(_LATER)

    def faulty(self, fault: Fault) -> Outcomes:
        """Episodes of which some may have met the fault."""
        return self.held_out()

    def changed(self, change: Change) -> tuple[Outcomes, Outcomes]:
        """The same tasks and luck, without the change and with it."""
        raise NotMeasured(_LATER)

    def general_loss(self) -> Ratio:
        """Nats and tokens, for each general conversation."""
        raise NotMeasured(_LATER)

    def start(self) -> "Evidence":
        """Of the model that training began with."""
        raise NotMeasured(_LATER)


_LATER = "turnax eval measures it"
