"""The verifier's success in a batch of episodes, as the figures that every evaluation gives."""

import contextlib

import numpy as np

from turnax.experiments.core.metrics import Metrics, prefixed
from turnax.experiments.core.statistics import Ratio, paired_gain, pass_at_k, wilson
from turnax.experiments.rollout.outcomes import Outcomes, summarise


class NotMeasured(Exception):
    """The message says why, and what would make it measurable."""


def success_by_task(outcomes: Outcomes) -> np.ndarray:
    """NaN where environment errors lost all of a task's episodes."""
    valid = outcomes.valid
    trials = np.where(valid.any(-1), valid.sum(-1), np.nan)
    return np.asarray((outcomes.success & valid).sum(-1) / trials)


def lost_counts(outcomes: Outcomes) -> Metrics:
    return {"episodes": outcomes.valid.size, "lost_episodes": int((~outcomes.valid).sum())}


def success_metrics(outcomes: Outcomes, baseline: np.ndarray | None = None) -> Metrics:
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


def pass_ks(samples: int) -> list[int]:
    return sorted({samples, *(2**i for i in range(samples.bit_length()))})


def pass_at(k: int, outcomes: Outcomes) -> Ratio:
    ratio = task_ratio(outcomes, outcomes.success, 1)
    if not (enough := ratio.counts >= k).any():
        raise NotMeasured(f"no task kept {k} samples")
    chances = pass_at_k(ratio.counts, ratio.totals, k)
    return ratio._replace(totals=chances * enough, counts=1.0 * enough, known=enough)


def task_ratio(
    outcomes: Outcomes, totals: np.ndarray, counts: np.ndarray | int, if_none: str = ""
) -> Ratio:
    """Sums each task's episodes, but for those that were lost or did not report."""
    totals, counts = np.broadcast_arrays(np.float64(totals), np.float64(counts))
    known = outcomes.valid & np.isfinite(totals) & np.isfinite(counts)
    if not known.any():
        raise NotMeasured("no episode reported it")
    if not counts[known].any():
        raise NotMeasured(if_none or "no turn was played")
    sums = totals.sum(-1, where=known), counts.sum(-1, where=known)
    return Ratio(*sums, np.asarray(known.any(-1)), known.size, int((~outcomes.valid).sum()))


def pass_at_k_metrics(outcomes: Outcomes) -> Metrics:
    ks = pass_ks(outcomes.success.shape[1])
    metrics: Metrics = dict.fromkeys(f"pass@{k}" for k in ks)
    for k in ks:
        with contextlib.suppress(NotMeasured):
            metrics[f"pass@{k}"] = pass_at(k, outcomes).value
    return metrics | prefixed("pass_k", lost_counts(outcomes))
