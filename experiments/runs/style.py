"""How figures look: colours that colour-blind readers can tell apart, and files fit for a paper."""

import collections
import itertools
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from turnax.experiments.core.files import atomic, write_text

# Okabe and Ito's palette, without its yellow, and then some of Paul Tol's.
BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#d55e00"
PINK, SKY, GREY = "#cc79a7", "#56b4e9", "#999999"
_DARK = "#000000", "#882255", "#999933", "#332288", "#661100"
PALETTE = BLUE, ORANGE, GREEN, RED, PINK, SKY, *_DARK, GREY
_OTHERS = "#44aa99", "#aa4499", "#117733", "#cc6677", "#ddcc77", "#6699cc"
# The first eight are those that are most often compared, and get the colours furthest apart.
_ALGORITHMS = (
    "grpo rloo grpo_passk cispo dmpo reinforce_pp gigpo ppo "
    "dr_grpo analytic_passk turn_grpo sft dapo gspo sapo dppo distill score_centering"
)
_COLOURS = dict(zip(_ALGORITHMS.split(), [*PALETTE, *_OTHERS], strict=True))
_MARKERS, _DASHES = "os^DvPX*<>ph", ("-", "--", ":", "-.")

COLUMN = 3.4  # inches, in a paper of two
_CHARACTER, _LINE = 0.063, 0.16  # inches, at the size below
# Publishers refuse matplotlib's default Type 3 fonts.
_FOR_PRINT: Any = {"font.size": 8, "axes.titlesize": 8, "pdf.fonttype": 42}

Look = dict[str, Any]


def looks(algorithms: Sequence[str]) -> list[Look]:
    """An algorithm has one colour in every figure, and its variants differ in dashes and markers.

    Variants of a single algorithm have no use for that, and get a colour each.
    """
    if len(set(algorithms)) == 1:
        palette = list(_COLOURS.values())
        first = palette.index(_COLOURS.get(algorithms[0], BLUE))
        places = [divmod(i, len(palette)) for i in range(len(algorithms))]
        chosen = [(palette[(first + place) % len(palette)], lap) for lap, place in places]
    else:
        seen: dict[str, Any] = collections.defaultdict(itertools.count)
        colours = _colours(algorithms)
        chosen = [(colours[name], next(seen[name])) for name in algorithms]
    return [
        {"color": colour, "linestyle": _DASHES[variant % 4], "marker": _MARKERS[i % len(_MARKERS)]}
        for i, (colour, variant) in enumerate(chosen)
    ]


class Panel(NamedTuple):
    draw: Callable[[Axes], object]
    height: float = 2.3  # in inches, like the next
    width: float = COLUMN


def figure(panels: Sequence[Panel], columns: int = 2) -> Figure:
    """At its printed size, with one legend below."""
    columns = min(columns, len(panels))
    rows = -(-len(panels) // columns)
    size = columns * max(p.width for p in panels), rows * max(p.height for p in panels)
    whole = Figure(figsize=size, layout="constrained")
    for place, panel in enumerate(panels, 1):
        axes = whole.add_subplot(rows, columns, place)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25, linewidth=0.5)
        axes.set_axisbelow(True)
        panel.draw(axes)
    _add_legend(whole)
    return whole


def write_figure(
    panels: Mapping[str, Panel], stem: Path, caption: Sequence[str], columns: int = 2
) -> None:
    """Writes a PNG, a PDF, and the caption's sentences as `STEM.txt`.

    If there are several panels, each is also `panels/STEM_NAME`, at one column's width.
    """
    write_text(stem.with_name(f"{stem.name}.txt"), "".join(f"{line}\n" for line in caption))
    with matplotlib.rc_context(_FOR_PRINT):
        _save(figure([*panels.values()], columns), stem)
        for name, panel in panels.items() if len(panels) > 1 else ():
            (stem.parent / "panels").mkdir(exist_ok=True)
            safe = re.sub(r"[^\w.-]+", "_", name)
            _save(figure([panel]), stem.parent / "panels" / f"{stem.name}_{safe}")


def as_shares(axes: Axes, label: str) -> None:
    """Scales the axis from 0 to the top of what has been drawn, which keeps close lines apart."""
    top = min(max(axes.get_ylim()[1], 0.1), 1.0)
    axes.set(ylim=(-0.02 * top, 1.02 * top), ylabel=label)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def plain(text: str) -> str:
    """A user's label, which matplotlib must not read as a formula or hide."""
    return text.replace("$", r"\$").lstrip("_")


def wrapped(text: str, inches: float) -> str:
    return plain(textwrap.fill(text, int(inches / _CHARACTER), break_on_hyphens=False))


def width_of(labels: Iterable[str]) -> float:
    """Of the widest line, in inches."""
    return _CHARACTER * max(len(line) for label in labels for line in label.split("\n"))


def _add_legend(whole: Figure) -> None:
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in whole.axes)
    if not (handles := {label: handle for own in pairs for handle, label in own}):
        return
    columns = min(max(int(whole.get_figwidth() / (width_of(handles) + 0.5)), 1), len(handles))
    lines = -(-len(handles) // columns) * max(label.count("\n") + 1 for label in handles)
    whole.set_figheight(whole.get_figheight() + _LINE * (lines + 1))
    look: Look = {"frameon": False, "columnspacing": 1.0, "handletextpad": 0.5}
    whole.legend(handles.values(), handles, loc="outside lower center", ncols=columns, **look)


def _colours(algorithms: Sequence[str]) -> dict[str, str]:
    """An algorithm that has no colour of its own gets one that the others here do not use."""
    known = {name: _COLOURS[name] for name in algorithms if name in _COLOURS}
    unused = [x for x in _COLOURS.values() if x not in (*known.values(), GREY)] or [GREY]
    others = dict.fromkeys(name for name in algorithms if name not in known)
    return known | dict(zip(others, itertools.cycle(unused)))


def _save(whole: Figure, stem: Path) -> None:
    for suffix in ("png", "pdf"):
        with atomic(stem.with_name(f"{stem.name}.{suffix}")) as partial:
            whole.savefig(partial, format=suffix, dpi=200)
