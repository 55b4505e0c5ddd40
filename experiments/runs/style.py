"""How figures look: colours that colour-blind readers can tell apart, and files fit for a paper."""

import collections
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from turnax.experiments.core.files import atomic

# Okabe and Ito's palette, without its yellow, and then some of Paul Tol's.
BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#d55e00"
PINK, SKY, GREY = "#cc79a7", "#56b4e9", "#999999"
_DARK = "#000000", "#882255", "#999933", "#332288", "#661100"
PALETTE = BLUE, ORANGE, GREEN, RED, PINK, SKY, *_DARK, GREY
_ALGORITHMS = "grpo rloo grpo_passk cispo dmpo dpo dapo gspo dr_grpo analytic_passk turn_grpo sft"
_COLOURS = dict(zip(_ALGORITHMS.split(), PALETTE, strict=True))
_COLOURS |= {"gigpo": "#44aa99", "ppo": "#aa4499", "sapo": "#117733", "dppo": "#cc6677"}
_COLOURS |= {"distill": "#ddcc77"}
_MARKERS, _DASHES = "os^DvPX*<>ph", ("-", "--", ":", "-.")

Look = dict[str, Any]


def looks(algorithms: Sequence[str]) -> list[Look]:
    """An algorithm has one colour in every figure, and its variants differ in dashes and markers.

    Variants of a single algorithm have no use for that, and get a colour each.
    """
    if len(set(algorithms)) == 1:
        palette = list(dict.fromkeys([*PALETTE, *_COLOURS.values()]))
        first = palette.index(_COLOURS.get(algorithms[0], BLUE))
        places = [divmod(i, len(palette)) for i in range(len(algorithms))]
        chosen = [(palette[(first + place) % len(palette)], lap) for lap, place in places]
    else:
        seen: dict[str, Any] = collections.defaultdict(itertools.count)
        chosen = [(_COLOURS.get(name, GREY), next(seen[name])) for name in algorithms]
    return [
        {"color": colour, "linestyle": _DASHES[variant % 4], "marker": _MARKERS[i % len(_MARKERS)]}
        for i, (colour, variant) in enumerate(chosen)
    ]


def panels(count: int, columns: int | None = None, **shared: bool) -> tuple[Figure, list[Axes]]:
    columns = columns or count
    rows = -(-count // columns)
    figure = Figure(figsize=(max(3.7 * columns, 5), 2.9 * rows + 0.4), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).ravel())  # type: ignore[call-overload]
    for one in axes:
        one.spines[["top", "right"]].set_visible(False)
        one.grid(alpha=0.25, linewidth=0.5)
        one.set_axisbelow(True)
    return figure, axes


def as_shares(axes: Axes, label: str) -> None:
    axes.set(ylim=(-0.02, 1.02), ylabel=label)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def legend(figure: Figure) -> None:
    """One for all panels, below them."""
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    handles = {label: handle for own in pairs for handle, label in own}
    fit = int(figure.get_figwidth() / (0.075 * max(map(len, handles), default=1) + 0.7))
    columns = min(max(fit, 1), len(handles))
    figure.set_figheight(figure.get_figheight() + 0.22 * (-(-len(handles) // columns) - 1))
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=columns, frameon=False
    )


def plain(text: str) -> str:
    """A user's label, which matplotlib must not read as a formula or hide."""
    return text.replace("$", r"\$").lstrip("_")


def save(figure: Figure, stem: Path) -> None:
    for suffix in ("png", "pdf"):
        # Publishers refuse matplotlib's default Type 3 fonts.
        path = stem.with_name(f"{stem.name}.{suffix}")
        with matplotlib.rc_context({"pdf.fonttype": 42}), atomic(path) as partial:
            figure.savefig(partial, format=suffix, dpi=150)
