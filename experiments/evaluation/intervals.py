"""95% intervals over tasks. The episodes and turns of one task are never taken as independent."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from turnax.algos.trajectory import Host


class Estimate(NamedTuple):
    value: float
    low: float | None  # None if there are too few tasks to tell
    high: float | None
    tasks: int


class Ratio(NamedTuple):
    """Σ totals / Σ counts, from what each task adds to them."""

    totals: Host
    counts: Host
    known: Host | bool = True  # false for a task that was lost, and adds nothing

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
    if half is None:
        return Estimate(value, None, None, int(known.sum()))
    factor = math.exp(half / value) if value else 1.0
    return Estimate(value, value / factor, value * factor, int(known.sum()))


def change(before: Ratio, after: Ratio, *, are_shares: bool = False) -> Estimate | None:
    """after − before, with a paired t-interval, on the tasks that both have. None without any."""
    if len(before.totals) != len(after.totals):
        return None
    both = before.known & after.known
    before, after = (Ratio(x.totals * both, x.counts * both) for x in (before, after))
    if not (before.counts.any() and after.counts.any()):
        return None
    used = np.any([*before[:2], *after[:2]], axis=0)
    value, tasks = after.value - before.value, int(used.sum())
    if (half := _half_width((after.influence - before.influence)[used])) is None:
        return Estimate(value, None, None, tasks)
    if are_shares and half < 1e-12:  # the rule of three: so many tasks could change, unseen
        half = 3 / tasks
    most = 1 if are_shares else math.inf
    return Estimate(value, max(value - half, -most), min(value + half, most), tasks)


def paired_gain(before: Host, after: Host) -> tuple[float | None, float | None, float | None]:
    """The mean change over the tasks that both measured, and its t-interval."""
    gain = change(
        *(Ratio(np.nan_to_num(x), np.ones(len(x)), ~np.isnan(x)) for x in (before, after))
    )
    return gain[:3] if gain and gain.low is not None else (None, None, None)


def _half_width(influence: Host) -> float | None:
    if (n := len(influence)) < 2:
        return None
    return float(stdtrit(n - 1, 0.975) * math.sqrt(np.square(influence).sum() * n / (n - 1)))
