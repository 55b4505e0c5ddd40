"""The luck that all of a method's runs share, and that their spread therefore does not show."""

import numpy as np

from turnax.experiments.core import statistics
from turnax.experiments.runs.formatting import RETURN, SUCCESS, headline
from turnax.experiments.studies.comparison.methods import Method, Run

_ERRORS_IN_AN_INTERVAL = 2 * 1.96


def shared_variance(x: Method, y: Method, metric: str) -> float:
    """Of the gap between their final scores: from the evaluated tasks, and from common seeds."""
    finals = [{run.config.seed: run.final(metric) for run in method.runs} for method in (x, y)]
    common = sorted(finals[0].keys() & finals[1].keys())
    variance = statistics.seed_variance(*(np.array([own[s] for s in common]) for own in finals))
    if metric not in (SUCCESS, RETURN):
        return variance
    first, second = _by_task(x, metric), _by_task(y, metric)
    if first is None or second is None:  # so the two errors are taken to add up, as they may
        return variance + (_error(x, metric) + _error(y, metric)) ** 2
    return variance + statistics.task_variance(first, second)


def _by_task(method: Method, metric: str) -> np.ndarray | None:
    """`[runs, tasks]`, of the last evaluation. Formats 1 and 2 did not keep it."""
    results = [_results(run, metric) for run in method.runs]
    if not all(results) or len(set(map(len, results))) > 1:
        return None
    values = np.array(results, float)
    failure = 0.0 if metric == SUCCESS else np.nanmin(values)
    return np.where(np.isnan(values), failure, values)


def _results(run: Run, metric: str) -> list[float | None]:
    results: list[float | None] = run.last_evaluation.get("by_task", [])
    return results if headline(run.rows[-1]) == metric else [0.0] * len(results)  # no verdicts


def _error(method: Method, metric: str) -> float:
    """The standard error over tasks of one run's final score."""
    rows = [run.rows[-1] for run in method.runs]
    widths = [(row.get(f"{metric}_high") or 0) - (row.get(f"{metric}_low") or 0) for row in rows]
    return float(np.mean(widths)) / _ERRORS_IN_AN_INTERVAL
