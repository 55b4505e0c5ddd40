"""The release checklist as JSON data, alone or against another policy's."""

import contextlib
import functools
from collections.abc import Collection
from typing import Any

from turnax.experiments.config.schema import ChecklistConfig
from turnax.experiments.evaluation import intervals
from turnax.experiments.evaluation.evidence import Evidence, NotMeasured
from turnax.experiments.evaluation.held_out import lost_note
from turnax.experiments.evaluation.intervals import Ratio
from turnax.experiments.evaluation.measures import Measure, measures

Entry = dict[str, Any]
Checklist = dict[str, dict[str, Entry]]  # by area, and then by measure


def checklist(
    evidence: Evidence,
    config: ChecklistConfig,
    areas: Collection[str],
    rival: Evidence | None = None,
) -> Checklist:
    """With a rival, an entry also has the rival's `lead`: its value less this one, paired."""
    reported = (rival or evidence).held_out().metrics
    fields = [name.removeprefix("right/") for name in reported if name.startswith("right/")]
    return {
        area: {name: _entry(measure, evidence, rival) for name, measure in own.items()}
        for area, own in measures(config, fields).items()
        if area in areas
    }


def _entry(measure: Measure, evidence: Evidence, rival: Evidence | None) -> Entry:
    try:
        read = measure.read(evidence)
    except NotMeasured as reason:
        return {"value": None, "not_measured": str(reason)}
    change = functools.partial(intervals.change, are_shares=measure.unit == "share")
    if isinstance(read, Ratio):
        single = intervals.share if measure.unit == "share" else intervals.amount
        entry = single(read)._asdict() | {"unit": measure.unit, "is_change": False} | _losses(read)
    elif estimate := change(*read):
        return estimate._asdict() | {"unit": measure.unit, "is_change": True} | _losses(*read)
    else:
        return {"value": None, "not_measured": "no task was measured on both sides"}
    with contextlib.suppress(NotMeasured):
        theirs = rival and measure.read(rival)
        if isinstance(theirs, Ratio) and (lead := change(read, theirs)):
            entry["lead"] = lead._asdict() | _losses(read, theirs)
    return entry


def _losses(*sides: Ratio) -> Entry:
    return {name: sum(getattr(x, name) for x in sides) for name in ("episodes", "lost_episodes")}


def shown(entry: Entry, unit: str | None = None) -> str:
    """An entry for a person. With a unit, it is a `lead`."""
    if entry["value"] is None:
        return "not measured"
    sign = "+" if unit or entry["is_change"] else ""
    if (unit or entry["unit"]) == "share":
        scale, form, suffix = 100, f"{sign}.1f", " pts" if sign else "%"
    else:
        scale, form, suffix = 1, sign + (",.0f" if abs(entry["value"]) >= 100 else ".3g"), ""
    value, low, high = (
        None if entry[key] is None else format(scale * entry[key] + 0.0, form)
        for key in ("value", "low", "high")
    )
    return f"{value}{suffix}" + (f" [{low}, {high}]" if low else "") + lost_note(entry)
