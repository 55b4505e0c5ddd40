"""Which episodes an evaluation plays, and the verifier's success in them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from turnax.algos.trajectory import Host
from turnax.experiments.config.schema import EvalConfig
from turnax.experiments.evaluation.intervals import paired_gain, wilson
from turnax.experiments.rollout.request import Request
from turnax.experiments.rollout.summary import Metrics, Outcomes, summarise


def spread(size: int, most: int) -> Host:
    """Up to `most` places among `size`, evenly apart."""
    count = min(most, size)
    return np.arange(count) * size // count


def fixed_request(config: EvalConfig, pool: int) -> Request:
    """Every evaluation of every run meets the same tasks with the same luck, so they pair up."""
    tasks = spread(pool, config.tasks)
    return Request(
        config.split, tasks, config.samples, config.temperature, ("eval",), is_evaluation=True
    )


def success_by_task(outcomes: Outcomes) -> Host:
    """NaN where environment errors lost all of a task's episodes."""
    valid = outcomes.valid
    trials = np.where(valid.any(-1), valid.sum(-1), np.nan)
    return np.asarray((outcomes.success & valid).sum(-1) / trials)


def lost_counts(outcomes: Outcomes) -> Metrics:
    return {"episodes": outcomes.valid.size, "lost_episodes": int((~outcomes.valid).sum())}


def lost_note(figures: Mapping[str, Any], start: str = "") -> str:
    """What must stand beside a figure that leaves episodes out. Format 1 kept only their share."""
    if lost := figures.get(f"{start}lost_episodes"):
        return f" ({lost:,} of {figures[f'{start}episodes']:,} episodes lost)"
    share = figures.get(f"{start}end/env_error")
    return f" ({share:.1%} of the episodes lost)" if share else ""


def success_metrics(outcomes: Outcomes, baseline: Host | None = None) -> Metrics:
    """With the `success_by_task` of an earlier evaluation, also the gain since then."""
    by_task = success_by_task(outcomes)
    judged = by_task[~np.isnan(by_task)]
    low, high = wilson(float(judged.mean()), len(judged))
    metrics = summarise(outcomes.without_reward()) | lost_counts(outcomes)
    metrics |= {"success": float(judged.mean()), "tasks": len(judged)}
    metrics |= {"success_low": low, "success_high": high}
    if (parts := outcomes.metrics.get("parts_right")) is not None:
        parts = parts[outcomes.valid & ~np.isnan(parts)]
        metrics["parts_right_std"] = float(parts.std(dtype=float)) if parts.size else None
    if baseline is not None:
        names = "gain", "gain_low", "gain_high"
        metrics |= dict(zip(names, paired_gain(baseline, by_task), strict=True))
    return metrics
