"""95% intervals over tasks. The episodes and turns of one task are never taken as independent."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from turnax.algos.trajectory import Host

_ROUNDING = 1e-9  # a spread below this share of the value is none
_MOST_LOG = 100.0  # an interval wider than this on the log scale says nothing


class Estimate(NamedTuple):
    value: float
    low: float | None  # None if there are too few tasks to tell, or an amount did not vary
    high: float | None
    tasks: int


class Ratio(NamedTuple):
    """Σ totals / Σ counts, from what each task adds to them."""

    totals: Host
    counts: Host
    known: Host | bool = True  # false for a task that was lost, and adds nothing
    episodes: int = 0  # that were played for it ...
    lost_episodes: int = 0  # ... and how many of those an error kept out

    @property
    def value(self) -> float:
        return float(self.totals.sum() / self.counts.sum())

    @property
    def influence(self) -> Host:
        """Each task's part in the estimate's error, by the delta method."""
        return np.asarray((self.totals - self.value * self.counts) / self.counts.sum())


def wilson(rate: float, tasks: float) -> tuple[float, float]:
    """Wilson's score interval, which holds up near 0 and 1."""
    pull = float(ndtri(0.975)) ** 2 / tasks
    half = math.sqrt(pull * (rate * (1 - rate) + pull / 4))
    low, high = ((rate + pull / 2 + sign * half) / (1 + pull) for sign in (-1, 1))
    return min(max(low, 0.0), rate), max(min(high, 1.0), rate)


def share(ratio: Ratio) -> Estimate:
    """Wilson's interval, as if each task were one trial, with Kish's discount for unequal sizes."""
    tasks = ratio.counts.sum() ** 2 / np.square(ratio.counts).sum()
    value = min(max(ratio.value, 0.0), 1.0)
    return Estimate(value, *wilson(value, float(tasks)), int(np.count_nonzero(ratio.counts)))


def amount(ratio: Ratio) -> Estimate:
    """A t-interval on the log scale, since a cost per success is skewed and never negative."""
    value, known = ratio.value, (ratio.totals != 0) | (ratio.counts != 0)
    half = _half_width(ratio.influence[known]) if np.count_nonzero(ratio.counts) > 1 else None
    if half is None or not _ROUNDING * value < half < _MOST_LOG * value:
        return Estimate(value, None, None, int(known.sum()))
    factor = math.exp(half / value)
    return Estimate(value, value / factor, value * factor, int(known.sum()))


def change(before: Ratio, after: Ratio, *, are_shares: bool = False) -> Estimate | None:
    """after − before, paired, on the tasks that both have. None without any.

    Amounts get a t-interval. Shares get Bonett and Price's, which adds a task that gained all and
    one that lost all, and so holds even if every task changed alike.
    """
    if len(before.totals) != len(after.totals):
        return None
    both = before.known & after.known
    before, after = (Ratio(x.totals * both, x.counts * both) for x in (before, after))
    if not (before.counts.any() and after.counts.any()):
        return None
    used = np.any([*before[:2], *after[:2]], axis=0)
    value, tasks = after.value - before.value, int(used.sum())
    influence = (after.influence - before.influence)[used]
    if (half := _half_width(influence)) is None:
        return Estimate(value, None, None, tasks)
    if are_shares:
        squares = np.square(tasks * influence).sum() + tasks * value**2 + 2
        centre = value * tasks / (tasks + 2)
        error = math.sqrt((squares / (tasks + 2) - centre**2) / (tasks + 2))
        half = float(stdtrit(tasks + 1, 0.975)) * error
        low, high = min(centre - half, value), max(centre + half, value)
        return Estimate(value, max(low, -1.0), min(high, 1.0), tasks)
    if half <= _ROUNDING * max(abs(before.value), abs(after.value)):
        return Estimate(value, None, None, tasks)
    return Estimate(value, value - half, value + half, tasks)


def paired_gain(before: Host, after: Host) -> tuple[float | None, float | None, float | None]:
    """The mean change in success over the tasks that both measured, and its interval."""
    sides = (Ratio(np.nan_to_num(x), np.ones(len(x)), ~np.isnan(x)) for x in (before, after))
    gain = change(*sides, are_shares=True)
    return gain[:3] if gain and gain.low is not None else (None, None, None)


def _half_width(influence: Host) -> float | None:
    if (n := len(influence)) < 2:
        return None
    return float(stdtrit(n - 1, 0.975) * math.sqrt(np.square(influence).sum() * n / (n - 1)))
