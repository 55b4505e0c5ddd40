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
    """It holds if the interval is above `bar`, and fails if it is below `bar + matters`.

    `tests` widens the interval for that many chances to hold, as Bonferroni would.
    """
    mean, low, high = _interval(values, tests)
    verdict: Verdict = "holds" if low > bar else "fails" if high <= bar + matters else "unclear"
    return Part(claim, measure, mean, (low, high), verdict, values.tolist())


def near(claim: str, measure: str, values: Host, target: float, tolerance: float) -> Part:
    """It holds if the interval is within the tolerance, and fails if it is wholly outside."""
    mean, low, high = _interval(values, 1)
    errors = low - target, high - target
    is_in, is_out = max(map(abs, errors)) <= tolerance, max(errors[0], -errors[1]) > tolerance
    verdict: Verdict = "holds" if is_in else "fails" if is_out else "unclear"
    return Part(claim, measure, mean, (low, high), verdict, values.tolist())


def times(claim: str, measure: str, ratios: Host, bar: float) -> Part:
    """`above` for ratios, on the log scale."""
    part = above(claim, measure, np.log(ratios), math.log(bar))
    low, high = map(math.exp, part.interval)
    return part._replace(
        measured=math.exp(part.measured), interval=(low, high), by_seed=ratios.tolist()
    )


def deciding(parts: Sequence[Part], need_all: bool = True) -> Part:
    """The first part that has the whole claim's verdict."""
    order = ["fails", "unclear", "holds"] if need_all else ["holds", "unclear", "fails"]
    return min(parts, key=lambda part: order.index(part.verdict))


def spent_to_match(curves: Sequence[tuple[Host, Host]]) -> list[float]:
    """What each curve `(spent, score)` took to get 90% of the way to the best that all reach.

    A fixed target would leave out the runs that never reach it. Where one gains nothing, they tie.
    """
    start, best = max(score[0] for _, score in curves), min(score.max() for _, score in curves)
    if best <= start:
        return [1.0] * len(curves)
    level, spent = start + 0.9 * (best - start), []
    for x, score in curves:
        i = int(np.argmax(score >= level))
        spent.append(float(np.interp(level, score[i - 1 : i + 1], x[i - 1 : i + 1])))
    return spent


def _interval(values: Host, tests: int) -> tuple[float, float, float]:
    if len(values) < 2 or not np.isfinite(values).all():
        raise ValueError(f"a verdict needs a finite number from each of several seeds: {values}")
    error = values.std(ddof=1) / math.sqrt(len(values))
    mean, half = float(values.mean()), float(stdtrit(len(values) - 1, 1 - 0.025 / tests) * error)
    return mean, mean - half, mean + half
