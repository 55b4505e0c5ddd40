"""Figures that compare methods. A line is the interquartile mean, and a band its 95% interval."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from turnax.experiments.core.statistics import improvement, iqm, iqm_interval
from turnax.experiments.runs import style
from turnax.experiments.runs.formatting import RETURN, SUCCESS, short_decoding_text
from turnax.experiments.runs.learning_curve import draw_random_play
from turnax.experiments.runs.style import Look, Panel, plain, wrapped
from turnax.experiments.studies.comparison.methods import (
    BUDGETS,
    Method,
    decodings,
    is_share,
    is_success,
    leads_by_seed,
    random_play,
    tuned_keys,
    value_text,
)
from turnax.experiments.studies.comparison.tables import Table
from turnax.experiments.studies.sweeps.search import is_number, ordered
from turnax.experiments.tasks.pools import HELD_OUT

_IN_LEGEND, _ON_AXIS = 2.7, 1.3  # the widest label, in inches
_BAND, _ALL_BANDS = 0.11, 0.33  # opacities. Many bands on top of each other would hide the lines
_FEW_POINTS = 9  # a longer curve marks only some, and others than its neighbours do


def looks(methods: Sequence[Method], skip: int = 0) -> list[Look]:
    """`skip` leaves the first few to another panel's methods, which share the legend."""
    return style.looks([method.kind for method in [methods[0]] * skip + [*methods]])[skip:]


def name_of(metric: str, methods: Sequence[Method]) -> str:
    if of_set := re.fullmatch(r"eval/sets/([^/]+)/(success|return)", metric):
        return plain(f"{of_set[2]} on {of_set[1]}")
    if metric not in (SUCCESS, RETURN):
        return plain(metric)
    kinds = {method.runs[0].evaluated_on for method in methods}
    name = metric.removeprefix("eval/")
    if kinds == {HELD_OUT}:
        name = f"held-out {name}"
    return f"{name} ({decodings(methods, short_decoding_text)})"


def band(
    axes: Axes,
    x: Any,
    scores: np.ndarray,
    label: str,
    look: Look,
    are_shares: bool = True,
    each_seed: bool = False,
    opacity: float = _BAND,
) -> None:
    """`scores` is `[runs, points]`. With `each_seed`, a thin line for each replaces the band."""
    value, low, high = iqm_interval(scores, are_shares=are_shares)
    every = max(len(x) // 5, 1)
    marked = slice(len(x) - 1 - len(axes.lines) % every, 0, -every)
    markers: Look = {"markersize": 3, "markevery": marked if len(x) > _FEW_POINTS else 1}
    axes.plot(x, value, label=wrapped(label, _IN_LEGEND), linewidth=1.2, **markers, **look)
    if each_seed:
        lines = [np.column_stack([x, own]) for own in scores]
        axes.add_collection(LineCollection(lines, colors=look["color"], linewidths=0.4, alpha=0.5))
        axes.autoscale_view()
    else:
        axes.fill_between(x, low, high, color=look["color"], alpha=opacity, linewidth=0)


def curves(
    methods: Sequence[Method],
    metric: str,
    budget: str = "steps",
    skip: int = 0,
    are_shares: bool = False,
    each_seed: bool = False,
    **labels: Any,
) -> Panel:
    """`labels` are a title, or other names for the axes. `are_shares` is for an unknown metric."""
    are_shares |= is_share(metric)
    opacity = min(_BAND, _ALL_BANDS / len(methods))

    def draw(axes: Axes) -> None:
        for method, look in zip(methods, looks(methods, skip), strict=True):
            steps, scores = method.curves(metric)
            if steps:
                spent = method.spent(budget, steps)
                band(axes, spent, scores, method.label, look, are_shares, each_seed, opacity)
        draw_random_play(axes, random_play(methods, metric))
        axes.set(xlabel=BUDGETS[budget], ylabel=name_of(metric, methods))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=budget != "time"))
        axes.xaxis.set_major_formatter("{x:g}" if budget == "time" else EngFormatter(sep=""))
        if is_success(metric):
            style.as_shares(axes, name_of(metric, methods))
        elif are_shares:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set(**labels)

    return Panel(draw)


def intervals(
    methods: Sequence[Method], scores: Sequence[np.ndarray], are_shares: bool = True, **labels: str
) -> Panel:
    """A row for each method, with a dot for each of its runs. They are spread, so ties show."""
    names = [wrapped(method.label, _ON_AXIS) for method in methods]

    def draw(axes: Axes) -> None:
        for row, (own, look) in enumerate(zip(scores, looks(methods), strict=True)):
            value, low, high = iqm_interval(own, are_shares=are_shares)
            bar: Look = {"linewidth": 8, "alpha": 0.35, "solid_capstyle": "butt"}
            axes.plot([low, high], [row, row], color=look["color"], **bar)
            axes.plot(value, row, markersize=5, **look)
            places = row + 0.6 * ((np.arange(len(own)) + 0.5) / len(own) - 0.5)
            axes.plot(own, places, ".", color="black", markersize=3, markeredgewidth=0)
        axes.set_yticks(range(len(methods)), names)
        axes.set(ylim=(len(methods) - 0.5, -0.5), **labels)
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        if are_shares:
            axes.xaxis.set_major_formatter(lambda x, _: f"{100 * x:.4g}%")

    return Panel(draw, 0.7 + _row_height(names) * len(methods))


def final_scores(methods: Sequence[Method], metric: str, **labels: str) -> Panel:
    finals = [method.finals(metric) for method in methods]
    name = wrapped(f"final {name_of(metric, methods)}", 2)
    return intervals(methods, finals, is_share(metric), xlabel=name, **labels)


def leads(methods: Sequence[Method], metric: str, **labels: str) -> Panel:
    scale, unit = (100, ", points") if is_share(metric) else (1, "")
    name = wrapped(f"lead over {methods[0].label}{unit}", 2)
    gaps = [scale * own for own in leads_by_seed(methods, metric)]
    panel = intervals(methods, gaps, are_shares=False, xlabel=name, **labels)

    def draw(axes: Axes) -> None:
        axes.axvline(0, color=style.GREY, linewidth=0.6)
        panel.draw(axes)

    return panel._replace(draw=draw)


def pass_at_k(methods: Sequence[Method]) -> Panel:
    def draw(axes: Axes) -> None:
        ticks: set[int] = set()
        for method, look in zip(methods, looks(methods), strict=True):
            ks, scores = method.pass_at_k()
            if ks:
                band(axes, ks, scores, method.label, look)
                ticks |= {*ks}
        axes.set_xscale("log", base=2)
        axes.set_xticks(sorted(ticks), map(str, sorted(ticks)))
        axes.set(xlabel="k, samples on each task", ylabel="pass@k")
        axes.yaxis.set_major_formatter(PercentFormatter(1))

    return Panel(draw)


def sensitivity(methods: Sequence[Method]) -> dict[str, Panel]:
    keys = tuned_keys([method.runs[0] for method in methods])
    return {key: Panel(functools.partial(_draw_sensitivity, methods, key)) for key in keys}


def _draw_sensitivity(methods: Sequence[Method], key: str, axes: Axes) -> None:
    """Each value's best trial over the other keys, with a dot a seed. A ring is the choice."""
    tuned = [
        (method.label, method.tuning, look)
        for method, look in zip(methods, looks(methods), strict=True)
        if method.tuning and key in method.tuning.chosen
    ]
    values = ordered([setting[key] for _, own, _ in tuned for setting, _ in own.trials])
    is_log = all(is_number(x) and x > 0 for x in values) and values[-1] >= 10 * values[0]
    place = float if is_log else values.index
    for label, own, look in tuned:
        scored = [(setting, scores) for setting, scores in own.trials if scores]
        trials = sorted(scored, key=lambda t: (t[0] not in own.collapsed, np.mean(t[1])))
        best = dict(sorted({place(setting[key]): scores for setting, scores in trials}.items()))
        means = {x: np.mean(scores) for x, scores in best.items()}
        name, colour, chosen = wrapped(label, _IN_LEGEND), look["color"], place(own.chosen[key])
        axes.plot([*means], [*means.values()], label=name, linewidth=1.2, markersize=3, **look)
        axes.plot([*best], [*best.values()], ".", color=colour, markersize=2, alpha=0.5)
        axes.plot(chosen, means[chosen], "o", color=colour, markersize=9, fillstyle="none")
    every = (x for m in methods if m.tuning for _, scores in m.tuning.trials for x in scores)
    axes.update_datalim([(1, x) for x in every], updatex=False)  # one scale for all the keys
    if is_log:
        axes.set_xscale("log")
    else:
        _label_columns(axes, [wrapped(value_text(x), _ON_AXIS) for x in values])
    metric = tuned[0][1].metric
    axes.set(xlabel=plain(key), ylabel=f"{metric.removeprefix('eval/')} on training tasks")
    if metric == SUCCESS:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def improvements(methods: Sequence[Method], metric: str, pairs: Table) -> Panel:
    """A star marks each of the `pairs` that has a winner."""
    finals, labels = [m.finals(metric) for m in methods], [m.label for m in methods]
    chances = np.array([[improvement(a, b).value for b in finals] for a in finals])
    np.fill_diagonal(chances, np.nan)
    texts = np.vectorize("{:.2f}".format, [object])(chances)
    places = itertools.combinations(range(len(methods)), 2)
    for (i, j), pair in zip(places, pairs.rows, strict=True):
        if pair["higher"] in (pair["x"], pair["y"]):
            texts[[i, j], [j, i]] += "*"
    title = f"P(X above Y) in final {name_of(metric, methods)}. Only those with * are significant"
    rows, columns = ("method X", labels), ("method Y", labels)
    return _matrix(chances, texts, rows, columns, title, "RdBu", (0, 1))


def heat_map(methods: Sequence[Method], metric: str, keys: Sequence[str]) -> Panel:
    """Each cell is one method, or empty."""
    values = [ordered([method.settings.get(key) for method in methods]) for key in keys]
    cells = np.full([len(own) for own in values], np.nan)
    for method in methods:
        place = (own.index(method.settings.get(key)) for own, key in zip(values, keys, strict=True))
        cells[tuple(place)] = iqm(method.finals(metric))
    rows, columns = (
        (key, list(map(value_text, own))) for key, own in zip(keys, values, strict=True)
    )
    form = "{:.1%}" if metric == SUCCESS else "{:.3g}"
    title = f"IQM of final {name_of(metric, methods)}"
    return _matrix(
        cells, np.vectorize(form.format, [object])(cells), rows, columns, title, "cividis"
    )


def _matrix(
    cells: np.ndarray,
    texts: np.ndarray,
    rows: tuple[str, list[str]],
    columns: tuple[str, list[str]],
    title: str,
    colours: str,
    limits: tuple[float | None, float | None] = (None, None),
) -> Panel:
    """It is wider than a column only if its cells would not fit."""
    left, below = ([wrapped(label, _ON_AXIS) for label in own] for _, own in (rows, columns))

    def draw(axes: Axes) -> None:
        image = axes.imshow(cells, colours, vmin=limits[0], vmax=limits[1], aspect="auto")
        for row, column in np.argwhere(~np.isnan(cells)):
            light = np.dot(image.cmap(image.norm(cells[row, column]))[:3], [0.3, 0.59, 0.11])
            look: Look = {"ha": "center", "va": "center", "color": "w" if light < 0.5 else "k"}
            axes.text(column, row, texts[row, column], fontsize=7, **look)
        axes.grid(False)
        axes.set_yticks(range(len(cells)), left)
        _label_columns(axes, below)
        axes.set(ylabel=plain(rows[0]), xlabel=plain(columns[0]), title=wrapped(title, 2))

    height = 1.0 + style.width_of(below) + _row_height(left) * len(cells)
    width = 0.4 + style.width_of(left) + max(0.38, _row_height(below)) * len(below)
    return Panel(draw, height, max(width, style.COLUMN))


def _label_columns(axes: Axes, labels: Sequence[str]) -> None:
    is_crowded = style.width_of(labels) * len(labels) > 2
    axes.set_xticks(range(len(labels)), labels, rotation=90 * is_crowded)


def _row_height(labels: Sequence[str]) -> float:
    return 0.13 * (2 + max(label.count("\n") for label in labels))
