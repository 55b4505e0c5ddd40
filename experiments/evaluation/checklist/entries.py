"""The release checklist as JSON data, alone or against another policy's."""

import contextlib
import functools
from collections.abc import Collection
from typing import Any

from turnax.experiments.config.schema import ChecklistConfig
from turnax.experiments.core import statistics
from turnax.experiments.core.statistics import Ratio
from turnax.experiments.evaluation.checklist.measures import Measure, measures
from turnax.experiments.evaluation.evaluator import Evaluator
from turnax.experiments.evaluation.metrics import NotMeasured

Entry = dict[str, Any]
Checklist = dict[str, dict[str, Entry]]  # by area, and then by measure
_ESTIMATES = {
    "share": statistics.share,
    "amount": statistics.amount,
    "return": statistics.signed_amount,
}


def checklist(
    evaluator: Evaluator[Any],
    config: ChecklistConfig,
    areas: Collection[str],
    other: Evaluator[Any] | None = None,
) -> Checklist:
    """With another policy, an entry also has that one's `lead`: its value less this one, paired."""
    reported = (other or evaluator).held_out.metrics
    fields = [name.removeprefix("right/") for name in reported if name.startswith("right/")]
    return {
        area: {name: _entry(measure, evaluator, other) for name, measure in own.items()}
        for area, own in measures(config, fields, not evaluator.held_out.has_success).items()
        if area in areas
    }


def _entry(measure: Measure, evaluator: Evaluator[Any], other: Evaluator[Any] | None) -> Entry:
    try:
        read = measure.read(evaluator)
    except NotMeasured as reason:
        return {"value": None, "not_measured": str(reason)}
    change = functools.partial(statistics.change, are_shares=measure.unit == "share")
    if isinstance(read, Ratio):
        entry = (
            _ESTIMATES[measure.unit](read)._asdict()
            | {"unit": measure.unit, "is_change": False}
            | _losses(read)
        )
    elif estimate := change(*read):
        return estimate._asdict() | {"unit": measure.unit, "is_change": True} | _losses(*read)
    else:
        return {"value": None, "not_measured": "no task was measured on both sides"}
    with contextlib.suppress(NotMeasured):
        theirs = other and measure.read(other)
        if isinstance(theirs, Ratio) and (lead := change(read, theirs)):
            entry["lead"] = lead._asdict() | _losses(read, theirs)
    return entry


def _losses(*sides: Ratio) -> Entry:
    names = "episodes", "lost_episodes", "left_out_episodes"
    return {name: sum(getattr(side, name) for side in sides) for name in names}
