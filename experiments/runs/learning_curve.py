"""The learning curve of one run."""

import functools
from pathlib import Path

from turnax.experiments.core.files import atomic
from turnax.experiments.runs import metrics_log
from turnax.experiments.runs.metrics_log import Row

_MARGINS = {"left": 0.07, "right": 0.98, "bottom": 0.14, "top": 0.96, "wspace": 0.25}


def plot_learning_curve(rows: list[Row], path: Path) -> None:
    """The last stage's held-out success, beside what that stage optimised."""
    from matplotlib.figure import Figure

    stage = rows[-1]["stage"] if rows else ""
    series = functools.partial(metrics_log.series, [row for row in rows if row["stage"] == stage])
    figure = Figure(figsize=(9, 3.5))  # with fixed margins, as a layout engine draws it all twice
    success, signal = figure.subplots(1, 2, sharex=True, gridspec_kw=_MARGINS)
    success.plot(*series("eval/success"), marker="o", label="evaluation, with its 95% interval")
    success.fill_between(*series("eval/success_low"), series("eval/success_high")[1], alpha=0.25)
    if stage == "rl":
        success.plot(*series("rollout/success"), linewidth=1, label="training rollouts")
    success.set(xlabel=f"{stage} step", ylabel="success", ylim=(0, 1.02))
    success.legend(loc="lower right")
    name = "rollout/reward/mean" if stage == "rl" else "train/loss"
    signal.plot(*series(name), color="C1")
    signal.set(xlabel=f"{stage} step", ylabel=name)
    with atomic(path) as partial:
        figure.savefig(partial, format="png", dpi=120)
