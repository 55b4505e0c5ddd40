"""Prints how often each kind of 95% interval holds the truth, and how often a winner is false."""

import argparse
from collections.abc import Callable, Iterable

import numpy as np

from turnax.experiments.core.statistics import (
    LEVEL,
    improvement,
    iqm,
    iqm_interval,
    p_value_with_luck,
    paired_gain,
    pairwise_p_values,
    seed_variance,
    task_variance,
)

Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]

SIZES = 2, 3, 5, 10, 20
# How far the chance of heads may lie from a half, for a task and for a seed.
LUCK = {
    "the episode alone": (0.0, 0.0),
    "the task": (0.5, 0.0),
    "the seed": (0.0, 0.2),
    "the task and the seed": (0.4, 0.1),
}
_TASKS = 256
# The true success of a run. What it reports is measured on `_TASKS` tasks.
RUNS: dict[str, Draw] = {
    "60% ± 10": lambda rng, shape: rng.normal(0.6, 0.1, shape).clip(0, 1),
    "skewed towards 100%": lambda rng, shape: rng.beta(8, 1, shape),
    "100%, 93% or 74%": lambda rng, shape: rng.choice([1, 0.93, 0.74], shape, p=[0.6, 0.25, 0.15]),
    "95%, and 15% of runs collapse": lambda rng, shape: 0.95 * (rng.random(shape) > 0.15),
    "95%, and 35% of runs collapse": lambda rng, shape: 0.95 * (rng.random(shape) > 0.35),
}
# The chances that a task is lost, and that it is won.
CHANGES = {
    "nearly all tasks become successes": (0.0, 0.9),
    "few change": (0.01, 0.04),
    "many change": (0.2, 0.3),
}


def iqm_coverage(draw: Draw, seeds: int, trials: int) -> float:
    rng = np.random.default_rng(0)
    truth = iqm(_reported(draw, rng, (400_000,)))
    _, low, high = iqm_interval(_reported(draw, rng, (seeds, trials)), are_shares=True)
    return float(np.mean((low <= truth) & (truth <= high)))


def improvement_coverage(draw: Draw, seeds: int, trials: int) -> float:
    """Against runs of 60% ± 10."""
    rng, other = np.random.default_rng(0), RUNS["60% ± 10"]
    gaps = _reported(draw, rng, (400_000,)) - _reported(other, rng, (400_000,))
    truth = np.mean(np.sign(gaps) + 1) / 2
    ours, theirs = (_reported(own, rng, (trials, seeds)) for own in (draw, other))
    return float(np.mean([x.low <= truth <= x.high for x in map(improvement, ours, theirs)]))


def gain_coverage(chances: tuple[float, float], tasks: int, trials: int) -> float:
    lost, won = chances
    rng = np.random.default_rng(0)
    changes = rng.choice([-1, 0, 1], (trials, tasks), p=[lost, 1 - lost - won, won])
    gains = (paired_gain(1.0 * (own < 0), 1.0 * (own > 0)) for own in changes)
    return float(np.mean([(low or 0) <= won - lost <= (high or 0) for _, low, high in gains]))


def false_winners(draw: Draw, seeds: int, methods: int, trials: int) -> float:
    """How often `compare` finds any winner among methods that are all the same."""
    sweeps = _reported(draw, np.random.default_rng(0), (trials, methods, seeds))
    least = (min(p for _, p in pairwise_p_values([*scores]).values()) for scores in sweeps)
    return float(np.mean([p < LEVEL for p in least]))


def false_winners_by_luck(luck: str, seeds: int, tasks: int, trials: int) -> float:
    """The same for heads against tails, whose runs all meet the same tasks and share their seeds.

    `luck` says what the chance of heads depends on.
    """
    rng, winners = np.random.default_rng(0), 0
    for _ in range(trials):
        chance = 0.5 + sum(rng.uniform(-x, x, shape) for x, shape in _spreads(luck, seeds, tasks))
        heads = 1.0 * (rng.random((seeds, tasks)) < chance)
        finals = heads.mean(1), 1 - heads.mean(1)
        variance = task_variance(heads, 1 - heads) + seed_variance(*finals)
        winners += p_value_with_luck(*finals, variance) < LEVEL
    return winners / trials


def _spreads(luck: str, seeds: int, tasks: int) -> list[tuple[float, tuple[int, int]]]:
    of_task, of_seed = LUCK[luck]
    return [(of_task, (1, tasks)), (of_seed, (seeds, 1))]


def _reported(draw: Draw, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(rng.binomial(_TASKS, draw(rng, shape)) / _TASKS)


def _print(
    title: str, sizes: Iterable[int], rows: dict[str, list[float]], form: str = ".0%"
) -> None:
    head = [title, *map(str, sizes)]
    print("|", " | ".join(head), "|\n" + "|---" * len(head) + "|")
    for name, shares in rows.items():
        print("|", " | ".join([name, *(format(share, form) for share in shares)]), "|")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4000)
    trials = parser.parse_args().trials
    for title, coverage in [("IQM", iqm_coverage), ("Improvement", improvement_coverage)]:
        rows = {name: [coverage(draw, n, trials) for n in SIZES] for name, draw in RUNS.items()}
        _print(f"{title}, by seeds", SIZES, rows)
    tasks = 2, 5, 16, 64, 256
    rows = {name: [gain_coverage(x, n, trials) for n in tasks] for name, x in CHANGES.items()}
    _print("Gain, by tasks", tasks, rows)
    counts = 2, 3, 6
    rows = {name: [false_winners(x, 10, n, trials) for n in counts] for name, x in RUNS.items()}
    _print("False winners, by methods", counts, rows, ".1%")
    seeds = 5, 10, 20
    rows = {luck: [false_winners_by_luck(luck, n, 64, trials) for n in seeds] for luck in LUCK}
    _print("False winners, by seeds", seeds, rows, ".1%")


if __name__ == "__main__":
    main()
