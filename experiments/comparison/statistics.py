"""Statistics over a few seeds, as Agarwal et al. (arXiv 2108.13264) recommend for RL."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from turnax.algos.trajectory import Host

ENOUGH_SEEDS = 5
_RESAMPLES = 4000


class Interval(NamedTuple):
    """The bounds are a 95% percentile bootstrap's, and NaN for a single run."""

    value: Host
    low: Host
    high: Host


def iqm(scores: Host, axis: int = 0) -> Host:
    """The mean of the middle half. Under 4 runs that is the mean."""
    return np.asarray(stats.trim_mean(scores, 0.25, axis=axis))


def iqm_interval(scores: Host) -> Interval:
    """Of `[runs, ...]`. A run is resampled whole, so a curve's points move together."""
    draws = np.random.default_rng(0).integers(len(scores), size=(_RESAMPLES, len(scores)))
    columns = np.reshape(scores, (len(scores), -1)).T  # one at a time, as a curve may be long
    bounds = np.array([_bounds(iqm(column[draws], 1), len(scores)) for column in columns])
    low, high = bounds.T.reshape(2, *np.shape(scores)[1:])
    return Interval(iqm(scores), low, high)


def improvement(a: Host, b: Host) -> Interval:
    """The chance that a run of `a` scores above a run of `b`, with a tie counted as a half."""
    wins, rng = (np.sign(a[:, None] - b) + 1) / 2, np.random.default_rng(0)
    ours, theirs = (rng.multinomial(n, np.full(n, 1 / n), _RESAMPLES) / n for n in wins.shape)
    return Interval(wins.mean(), *_bounds(((ours @ wins) * theirs).sum(-1), min(wins.shape)))


def p_value(a: Host, b: Host) -> float:
    """Mann and Whitney's two-sided test. Unlike a bootstrap, it holds for few runs."""
    if len({*a, *b}) == 1:
        return 1.0
    return float(stats.mannwhitneyu(a, b).pvalue)  # type: ignore[attr-defined]


def _bounds(resampled: Host, runs: int) -> Host:
    return np.quantile(resampled, [0.025, 0.975]) if runs > 1 else np.full(2, np.nan)
