"""The learning curve of one run."""

import functools
from pathlib import Path

from turnax.experiments.core.files import atomic
from turnax.experiments.runs import metrics_log
from turnax.experiments.runs.formatting import SUCCESS, headline, short_decoding_text
from turnax.experiments.runs.metrics_log import Row

_MARGINS = {"left": 0.07, "right": 0.98, "bottom": 0.14, "top": 0.96, "wspace": 0.25}


def plot_learning_curve(rows: list[Row], temperature: float, path: Path) -> None:
    """The last stage's held-out success or return, beside what that stage optimised."""
    from matplotlib.figure import Figure

    stage = rows[-1]["stage"] if rows else ""
    series = functools.partial(metrics_log.series, [row for row in rows if row["stage"] == stage])
    figure = Figure(figsize=(9, 3.5))  # with fixed margins, as a layout engine draws it all twice
    success, signal = figure.subplots(1, 2, sharex=True, gridspec_kw=_MARGINS)
    name = next(filter(None, map(headline, reversed(rows))), SUCCESS)
    label = f"evaluation ({short_decoding_text(temperature)}), with its 95% interval"
    success.plot(*series(name), marker="o", label=label)
    success.fill_between(*series(f"{name}_low"), series(f"{name}_high")[1], alpha=0.25)
    if stage == "rl" and name == SUCCESS:
        success.plot(*series("rollout/success"), linewidth=1, label="training rollouts")
    success.set(xlabel=f"{stage} step", ylabel=name.removeprefix("eval/"))
    success.set_ylim((0, 1.02) if name == SUCCESS else None)
    success.legend(loc="lower right")
    name = "rollout/reward/mean" if stage == "rl" else "train/loss"
    signal.plot(*series(name), color="C1")
    signal.set(xlabel=f"{stage} step", ylabel=name)
    with atomic(path) as partial:
        figure.savefig(partial, format="png", dpi=120)
