"""Thresholds on the checklist's measures, as a release gate."""

from typing import Any

from turnax.experiments.config.schema import Config, Threshold
from turnax.experiments.core.errors import UserError, suggestion
from turnax.experiments.evaluation.checklist.entries import Checklist, Entry
from turnax.experiments.evaluation.checklist.measures import FIELD, measures
from turnax.experiments.runs.formatting import lost_note


def gated_areas(config: Config) -> set[str]:
    """The areas that the gate reads. It refuses a threshold that names no measure."""
    fields = [name.removeprefix(FIELD) for name in config.gate if name.startswith(FIELD)]
    known = {
        name: (area, measure)
        for area, own in measures(config.checklist, fields).items()
        for name, measure in own.items()
    }
    for name, threshold in config.gate.items():
        if name not in known:
            raise UserError(f"gate: there is no measure {name!r}. {suggestion(name, known)}")
        limits = [abs(limit) for limit in (threshold.min, threshold.max) if limit]
        if known[name][1].unit == "share" and max(limits, default=0) > 1:
            raise UserError(f"gate.{name} is a share: write 0.9 for 90%")
    return {known[name][0] for name in config.gate}


def judge(
    thresholds: dict[str, Threshold],
    checklist: Checklist,
    lost: float,
    max_lost: float,
    is_contaminated: bool = False,
) -> dict[str, Any]:
    """Lost episodes fail it too, since errors that strike only failures would flatter a policy.

    So does an evaluation that asked for held-out tasks, and found that they were trained on.
    """
    entries = {name: entry for own in checklist.values() for name, entry in own.items()}
    absent = {"value": None, "not_measured": "the environment has no such field"}
    failures = {
        name: why
        for name, threshold in thresholds.items()
        if (why := _failure(threshold, entries.get(name, absent), max_lost))
    }
    if lost > max_lost:
        failures["lost_episodes"] = f"{lost:.1%} were lost to errors, above checklist.max_lost"
    if is_contaminated:
        failures["evaluated_on"] = "no task is known to be held out from this policy"
    return {"passed": not failures, "checked": list(thresholds), "failures": failures}


def _failure(threshold: Threshold, entry: Entry, max_lost: float) -> str | None:
    if entry["value"] is None:
        return f"not measured: {entry['not_measured']}"
    if entry["lost_episodes"] > max_lost * entry["episodes"]:
        return f"it rests on a remnant{lost_note(entry)}, and checklist.max_lost is {max_lost:g}"
    low, high = (entry[end if threshold.confident else "value"] for end in ("low", "high"))
    if low is None:
        return "it has no interval, since it has too few tasks or they do not vary"
    what = "its interval reaches " if threshold.confident else "it is "
    if threshold.min is not None and low < threshold.min - 1e-12:
        return f"{what}{low:.4g}, below {threshold.min:g}"
    if threshold.max is not None and high > threshold.max + 1e-12:
        return f"{what}{high:.4g}, above {threshold.max:g}"
    return None
