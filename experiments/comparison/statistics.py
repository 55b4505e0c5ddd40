"""Statistics over a few seeds.

The estimates are those that Agarwal et al. (arXiv 2108.13264) recommend for RL. Their bootstrap
intervals need many tasks, and are far too narrow for a few runs of one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import stdtrit

from turnax.algos.trajectory import Host
from turnax.experiments.evaluation.intervals import wilson

ENOUGH_SEEDS = 5


class Interval(NamedTuple):
    """95% bounds, or NaN where the runs cannot give any. docs/sweeps.md has their coverage."""

    value: Host
    low: Host
    high: Host


def iqm(scores: Host, axis: int = 0) -> Host:
    """The mean of the middle half. Under 4 runs that is the mean."""
    return np.asarray(stats.trim_mean(scores, 0.25, axis=axis))


def iqm_interval(scores: Host, *, are_shares: bool) -> Interval:
    """Of `[runs, ...]`: the wider of Tukey and McLaughlin's interval and Student's.

    A few runs often agree by chance, at 100% most of all. So for shares the interval also holds
    Wilson's for 2n² trials, a floor that was chosen by simulation. Other scores that all tie have
    no interval.
    """
    value, n = iqm(scores), len(scores)
    if n < 2:
        return Interval(value, value * np.nan, value * np.nan)
    ordered, trimmed = np.sort(scores, axis=0), n // 4
    kept = n - 2 * trimmed
    winsorized = np.clip(ordered, ordered[trimmed], ordered[-1 - trimmed])
    half = np.maximum(
        stdtrit(kept - 1, 0.975) * np.sqrt(winsorized.var(0) * n / (kept * (kept - 1))),
        stdtrit(n - 1, 0.975) * np.sqrt(ordered.var(0) / (n - 1)),
    )
    if not are_shares:
        half = np.where(ordered[0] == ordered[-1], np.nan, half)
        return Interval(value, value - half, value + half)
    low, high = np.vectorize(wilson)(value.clip(0, 1), 2 * n**2)
    return Interval(value, np.clip(value - half, 0, low), np.clip(value + half, high, 1))


def improvement(a: Host, b: Host) -> Interval:
    """The chance that a run of `a` scores above a run of `b`, with a tie counted as a half.

    Whatever the scores, its variance is at most that of a share of as many trials as the smaller
    side has runs. So the interval is Wilson's for that many.
    """
    value, runs = float(np.mean(np.sign(a[:, None] - b) + 1) / 2), min(len(a), len(b))
    bounds = wilson(value, runs) if runs > 1 else (np.nan, np.nan)
    return Interval(*map(np.asarray, (value, *bounds)))


def p_value(a: Host, b: Host) -> float:
    """Mann and Whitney's two-sided test. Unlike a bootstrap, it holds for few runs."""
    if len({*a, *b}) == 1:
        return 1.0
    return float(stats.mannwhitneyu(a, b).pvalue)  # type: ignore[attr-defined]


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected so that the chance of any false finding among them all stays at the level."""
    order, corrected = np.argsort(p_values), np.empty(len(p_values))
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    corrected[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return list(corrected.tolist())
