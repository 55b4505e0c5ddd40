"""Tables that compare methods, as Markdown, CSV and LaTeX."""

import csv
import io
import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from turnax.experiments.core import statistics
from turnax.experiments.core.files import write_text
from turnax.experiments.core.statistics import ENOUGH_SEEDS, Interval
from turnax.experiments.studies.comparison.methods import BUDGETS, Method, is_share

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}


class Table(NamedTuple):
    rows: list[dict[str, Any]]  # a cell is text, a number or an `Interval`
    form: str  # of its intervals

    def data(self) -> list[dict[str, Any]]:
        """With each interval as three numbers, and None for NaN."""
        return [
            {k: v for name, cell in row.items() for k, v in _spread(name, cell)}
            for row in self.rows
        ]

    def markdown(self) -> str:
        lines = [list(map(for_markdown, row)) for row in self._cells()]
        lines.insert(1, ["---"] * len(lines[0]))
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def latex(self) -> str:
        """It needs the booktabs package."""
        head, *body = (" & ".join(map(_for_latex, row)) + " \\\\\n" for row in self._cells())
        columns = "".join("l" if isinstance(cell, str) else "r" for cell in self.rows[0].values())
        rules = f"\\toprule\n{head}\\midrule\n{''.join(body)}\\bottomrule\n"
        return f"\\begin{{tabular}}{{{columns}}}\n{rules}\\end{{tabular}}\n"

    def write(self, stem: Path) -> None:
        data, text = self.data(), io.StringIO()
        writer = csv.DictWriter(text, list(data[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: _for_spreadsheet(x) for name, x in row.items()} for row in data)
        texts = {".md": self.markdown(), ".csv": text.getvalue(), ".tex": self.latex()}
        for suffix, content in texts.items():
            write_text(stem.with_suffix(suffix), content)

    def _cells(self) -> list[list[str]]:
        head = [name.replace("_", " ").capitalize().replace("iqm", "IQM") for name in self.rows[0]]
        return [head, *([self._shown(cell) for cell in row.values()] for row in self.rows)]

    def _shown(self, cell: Any) -> str:
        if isinstance(cell, Interval):
            value, low, high = (format(float(x), self.form) for x in cell)
            return value if math.isnan(cell.low) else f"{value} [{low}, {high}]"
        if isinstance(cell, str):
            return " ".join(cell.split())
        return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"


def summary(methods: Sequence[Method], metric: str, form: str) -> Table:
    rows, shares = [], is_share(metric)
    for method in methods:
        whole = np.array([np.mean(list(run.curve(metric).values())) for run in method.runs])
        row = {"method": method.label, "seeds": len(method.runs)}
        row |= {"final_iqm": statistics.iqm_interval(method.finals(metric), are_shares=shares)}
        row |= {"curve_iqm": statistics.iqm_interval(whole, are_shares=shares)}
        row |= {"lost_episodes": sum(run.lost_episodes() for run in method.runs)}
        rows.append(row | {b.replace("time", "seconds"): method.total(b) for b in BUDGETS})
    return Table(rows, form)


def pairs(methods: Sequence[Method], metric: str) -> Table:
    rows, every = [], list(itertools.combinations(methods, 2))
    p_values = [statistics.p_value(x.finals(metric), y.finals(metric)) for x, y in every]
    for (x, y), p, corrected in zip(every, p_values, statistics.holm(p_values), strict=True):
        chance = statistics.improvement(x.finals(metric), y.finals(metric))
        if min(len(x.runs), len(y.runs)) < ENOUGH_SEEDS:
            higher = "too few seeds to tell"
        elif corrected >= 0.05:
            higher = "cannot tell"
        else:
            higher = x.label if chance.value > 0.5 else y.label
        row = {"x": x.label, "y": y.label, "chance_x_higher": chance, "p_value": p}
        rows.append(row | {"p_corrected": corrected, "higher": higher})
    return Table(rows, ".2f")


def for_markdown(text: str) -> str:
    return re.sub(r"([|*<\\`]|(?<=\])\()", r"\\\1", " ".join(text.split()))


def _for_spreadsheet(cell: Any) -> Any:
    """A leading apostrophe keeps text from being read as a formula."""
    is_formula = isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell)
    return f"'{cell}" if is_formula else cell


def _spread(name: str, cell: Any) -> list[tuple[str, Any]]:
    if not isinstance(cell, Interval):
        return [(name, cell)]
    numbers = (None if math.isnan(x) else float(x) for x in cell)
    return list(zip((name, f"{name}_low", f"{name}_high"), numbers, strict=True))


def _for_latex(text: str) -> str:
    return re.sub(r"[\\~^<>|\[\]&%$#_{}]", lambda m: _LATEX.get(m[0], f"\\{m[0]}"), text)
