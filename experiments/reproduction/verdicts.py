"""From one number for each seed to a verdict, by a 95% t-interval over the seeds."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

from turnax.algos.trajectory import Host

Verdict = Literal["holds", "fails", "unclear"]


class Part(NamedTuple):
    """One thing that a claim asserts."""

    claim: str
    measure: str
    measured: float
    interval: tuple[float, float]
    verdict: Verdict
    by_seed: list[float]


def above(
    claim: str, measure: str, values: Host, bar: float, *, matters: float = 0.0, tests: int = 1
) -> Part:
    """It fails if the interval is below `bar + matters`, and else holds if it is above `bar`.

    `tests` widens the interval for that many chances to hold, as Bonferroni would.
    """
    mean, low, high = _interval(values, tests)
    verdict: Verdict = "fails" if high <= bar + matters else "holds" if low > bar else "unclear"
    return Part(claim, measure, mean, (low, high), verdict, values.tolist())


def near(claim: str, measure: str, values: Host, target: float, tolerance: float) -> Part:
    """It holds if the interval is within the tolerance, and fails if it is wholly outside."""
    mean, low, high = _interval(values, 1)
    errors = low - target, high - target
    is_in, is_out = max(map(abs, errors)) <= tolerance, max(errors[0], -errors[1]) > tolerance
    verdict: Verdict = "holds" if is_in else "fails" if is_out else "unclear"
    return Part(claim, measure, mean, (low, high), verdict, values.tolist())


def times(claim: str, measure: str, ratios: Host, bar: float, *, tests: int = 1) -> Part:
    """`above` for ratios, on the log scale."""
    part = above(claim, measure, np.log(ratios), math.log(bar), tests=tests)
    low, high = map(math.exp, part.interval)
    return part._replace(
        measured=math.exp(part.measured), interval=(low, high), by_seed=ratios.tolist()
    )


def deciding(parts: Sequence[Part], need_all: bool = True) -> Part:
    """The first part that has the whole claim's verdict."""
    order = ["fails", "unclear", "holds"] if need_all else ["holds", "unclear", "fails"]
    return min(parts, key=lambda part: order.index(part.verdict))


def spent_to_match(curves: Sequence[tuple[Host, Host]]) -> list[float]:
    """What each curve `(spent, score)` took to get three quarters of the way to their mean best.

    One that never gets there is extrapolated at its own pace, up to four times its budget.
    """
    start = max(score[0] for _, score in curves)
    level = start + 0.75 * (np.mean([score.max() for _, score in curves]) - start)
    if level <= start:
        return [1.0] * len(curves)
    spent = []
    for x, score in curves:
        if i := int(np.argmax(score >= level)):
            spent.append(float(np.interp(level, score[i - 1 : i + 1], x[i - 1 : i + 1])))
        else:
            spent.append(float(x[-1] / max((score.max() - start) / (level - start), 0.25)))
    return spent


def _interval(values: Host, tests: int) -> tuple[float, float, float]:
    if len(values) < 2 or not np.isfinite(values).all():
        raise ValueError(f"a verdict needs a finite number from each of several seeds: {values}")
    error = values.std(ddof=1) / math.sqrt(len(values))
    mean, half = float(values.mean()), float(stdtrit(len(values) - 1, 1 - 0.025 / tests) * error)
    if np.ptp(values) < 1e-12:
        # Seeds that all tie show no spread. This share of seeds could differ and not be among
        # them, and a value is a share, a difference of two, or a logarithm of about their size.
        half = (1 - (0.05 / tests) ** (1 / len(values))) * max(1, abs(mean))
    return mean, mean - half, mean + half
