"""Metrics: named numbers, with None for one that could not be measured."""

import numpy as np

Metrics = dict[str, float | None]


def mean(values: np.ndarray) -> float | None:
    """Of the values that are numbers, or None if none is."""
    values = np.asarray(values, np.float64)
    values = values[~np.isnan(values)]
    return float(values.mean()) if values.size else None


def prefixed(section: str, metrics: Metrics) -> Metrics:
    return {f"{section}/{name}": value for name, value in metrics.items()}
