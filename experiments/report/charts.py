"""The report's charts, as SVG."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from turnax.experiments.analysis.alarms import Alarm
from turnax.experiments.runs.metrics_log import Row, series

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_BLUE, _SKY, _ORANGE, _RED, _GREEN, _GREY = (
    "#0072b2", "#56b4e9", "#e69f00", "#d55e00", "#009e73", "#bbbbbb"
)  # fmt: skip


class Chart(NamedTuple):
    title: str
    svg: bytes


def charts(rows: Sequence[Row], alarms: Sequence[Alarm]) -> Iterator[Chart]:
    """Those that one stage's rows and alarms can fill."""
    plots: list[tuple[str, Callable[[Axes, Sequence[Row]], None], str | None]] = [
        ("Training reward", _reward, "reward_hacking"),
        ("Held-out success", _success, "reward_hacking"),
        ("Groups with no advantage", _idle_groups, "stall"),
        ("The curriculum's pool", _curriculum, None),
        ("Loss", _loss, None),
    ]
    for title, plot, kind in plots:
        figure = Figure(figsize=(5.6, 3.2), layout="constrained")
        axes = figure.subplots()
        plot(axes, rows)
        if not axes.has_data():
            continue
        for alarm in (alarm for alarm in alarms if alarm.kind == kind):
            axes.axvline(alarm.steps[0], color=_RED, linestyle="--", label="alarm")
        axes.set(xlabel=f"{rows[0]['stage']} step", xlim=(0, max(rows[-1]["step"], 1)))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
        figure.savefig(svg := io.BytesIO(), format="svg")
        yield Chart(title, svg.getvalue())


def _line(axes: Axes, rows: Sequence[Row], name: str, label: str, colour: str, dots: bool) -> None:
    steps, values = series(rows, name)
    if steps:
        marker = "o" if dots or len(steps) == 1 else ""
        width = 2 if dots else 1
        axes.plot(
            steps, values, label=label, color=colour, marker=marker, ms=4, lw=width, clip_on=False
        )


def _stack(axes: Axes, rows: Sequence[Row], layers: dict[str, tuple[str, str]]) -> None:
    rows = [row for row in rows if all(row.get(name) is not None for name in layers)]
    if rows:
        labels, colours = zip(*layers.values(), strict=True)
        values = [[row[name] for row in rows] for name in layers]
        axes.stackplot([row["step"] for row in rows], values, labels=labels, colors=colours)


def _as_shares(axes: Axes, label: str) -> None:
    axes.set(ylim=(0, 1), ylabel=label)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _reward(axes: Axes, rows: Sequence[Row]) -> None:
    _line(axes, rows, "rollout/reward/mean", "the step's batch", _GREY, False)
    _line(axes, rows, "rollout/reward/valid_mean", "its groups with an advantage", _SKY, False)
    _line(axes, rows, "monitor/reward/mean", "fixed training tasks", _ORANGE, True)
    axes.set(ylabel="mean return")


def _success(axes: Axes, rows: Sequence[Row]) -> None:
    _line(axes, rows, "eval/metrics/parts_right", "partial success", _GREY, False)
    _line(axes, rows, "eval/success", "success, with its 95% interval", _BLUE, True)
    (steps, low), (_, high) = (series(rows, f"eval/success_{end}") for end in ("low", "high"))
    if steps and len(low) == len(high):
        axes.fill_between(steps, low, high, color=_BLUE, alpha=0.2, linewidth=0)
    _as_shares(axes, "by the verifier")


def _idle_groups(axes: Axes, rows: Sequence[Row]) -> None:
    layers = {"all_fail": ("all fail", _ORANGE), "all_pass": ("all pass", _GREEN)}
    _stack(axes, rows, {f"analysis/{kind}_groups": look for kind, look in layers.items()})
    _line(axes, rows, "analysis/zero_adv_groups", "all with equal rewards", "black", False)
    _as_shares(axes, "of the batch's groups")


def _curriculum(axes: Axes, rows: Sequence[Row]) -> None:
    layers = {
        "mastered": ("mastered", _GREEN),
        "in_band": ("in the band", _SKY),
        "hard": ("too hard", _ORANGE),
        "unknown": ("untried", "#e6e6e6"),
    }
    _stack(axes, rows, {f"curriculum/{kind}": look for kind, look in layers.items()})
    _line(axes, rows, "curriculum/pass_rate", "mean pass rate of the tried", "black", False)
    _as_shares(axes, "of the tasks")


def _loss(axes: Axes, rows: Sequence[Row]) -> None:
    if rows[0]["stage"] != "rl":  # a policy gradient's loss says nothing of progress
        _line(axes, rows, "train/loss", "training loss", _BLUE, False)
        axes.set(ylabel="loss")
