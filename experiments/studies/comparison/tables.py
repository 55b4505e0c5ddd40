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
from turnax.experiments.core.errors import UserError, suggestion
from turnax.experiments.core.files import write_text
from turnax.experiments.core.statistics import ENOUGH_SEEDS, Interval
from turnax.experiments.runs.formatting import decoding_text
from turnax.experiments.studies.comparison.luck import shared_variance
from turnax.experiments.studies.comparison.methods import (
    BUDGET_COLUMNS,
    Method,
    decodings,
    is_reward,
    is_share,
    leads_by_seed,
    set_metrics,
    tuned_keys,
    value_text,
)

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_HEADINGS = {"final_iqm": "Final IQM", "curve_iqm": "Curve IQM", "chance_x_higher": "P(X above Y)"}
_HEADINGS |= {"p_value": "p-value", "p_corrected": "Corrected p"}


class Table(NamedTuple):
    rows: list[dict[str, Any]]  # a cell is text, a number or an `Interval`
    form: str = ".3g"  # of its intervals
    caption: str = ""
    printed: Sequence[str] = ()  # the columns of its LaTeX, if not all

    def data(self) -> list[dict[str, Any]]:
        """With each interval as three numbers, and None for NaN."""
        return [
            {k: v for name, cell in row.items() for k, v in _spread(name, cell)}
            for row in self.rows
        ]

    def markdown(self) -> str:
        lines = [list(map(for_markdown, row)) for row in self._cells()]
        lines.insert(1, ["---"] * len(lines[0]))
        table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        return f"{for_markdown(self.caption)}\n\n{table}"

    def only(self, columns: Sequence[str]) -> "Table":
        for name in sorted({*columns} - self.rows[0].keys()):
            raise UserError(f"there is no column {name!r}. {suggestion(name, self.rows[0])}")
        return self._replace(rows=[{name: row[name] for name in columns} for row in self.rows])

    def latex(self, warnings: Sequence[str]) -> str:
        """It needs the booktabs package. Its notes are a paragraph below, which wraps."""
        head, *body = (" & ".join(map(_for_latex, row)) + " \\\\\n" for row in self._cells())
        columns = "".join("l" if isinstance(cell, str) else "r" for cell in self.rows[0].values())
        rules = f"\\toprule\n{head}\\midrule\n{''.join(body)}\\bottomrule\n"
        notes = _for_latex(" ".join(" ".join([self.caption, *warnings]).split()))
        table = f"\\begin{{tabular}}{{{columns}}}\n{rules}\\end{{tabular}}\n"
        return f"{table}\\par\\smallskip{{\\footnotesize {notes}\\par}}\n"

    def write(self, stem: Path, warnings: Sequence[str]) -> None:
        write_text(
            stem.with_suffix(".md"), f"{self.markdown()}\n{bullets(warnings)}".strip() + "\n"
        )
        printed = self.only(self.printed) if self.printed else self
        write_text(stem.with_suffix(".tex"), printed.latex(warnings))
        self.write_csv(stem)

    def write_csv(self, stem: Path) -> None:
        data, text = self.data(), io.StringIO()
        writer = csv.DictWriter(text, list(data[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: _for_spreadsheet(x) for name, x in row.items()} for row in data)
        write_text(stem.with_suffix(".csv"), text.getvalue())

    def _cells(self) -> list[list[str]]:
        head = [
            _HEADINGS.get(name, name if "." in name else name.replace("_", " ").capitalize())
            for name in self.rows[0]
        ]
        return [head, *([self._shown(*cell) for cell in row.items()] for row in self.rows)]

    def _shown(self, column: str, cell: Any) -> str:
        if column.startswith("cut_by_"):
            return f"{cell:.0%}"
        if isinstance(cell, Interval):
            value, low, high = (format(float(x), self.form) for x in cell)
            return value if math.isnan(cell.low) else f"{value} [{low}, {high}]"
        if isinstance(cell, str | None):
            return " ".join((cell or "").split())
        return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"


def summary(
    methods: Sequence[Method], metric: str, form: str, columns: Sequence[str] = ()
) -> Table:
    rows, shares = [], is_share(metric)
    for method in methods:
        whole = np.array([run.curve_mean(metric) for run in method.runs])
        row = {"method": method.label, "seeds": len(method.runs)}
        row |= {"final_iqm": statistics.iqm_interval(method.finals(metric), are_shares=shares)}
        row |= {"curve_iqm": statistics.iqm_interval(whole, are_shares=shares)}
        row |= {"lost_episodes": sum(run.lost_episodes() for run in method.runs)}
        row["cut_by_token_limit"] = method.final_share("eval/end/token_limit")
        rows.append(row | {column: method.total(b) for b, column in BUDGET_COLUMNS.items()})
    what = (
        f"{metric}, {decodings(methods, decoding_text)}" if metric.startswith("eval/") else metric
    )
    caption = f"{what}, as the interquartile mean (IQM) over seeds, with a 95% interval."
    table = Table(rows, form, caption, columns or ("method", "seeds", "final_iqm", "curve_iqm"))
    table.only(table.printed)  # so that a wrong name fails before anything is written
    return table


def sets(methods: Sequence[Method]) -> Table:
    rows, metrics = [], set_metrics(methods)
    for (label, metric), method in itertools.product(metrics.items(), methods):
        if all(metric in run.rows[-1] for run in method.runs):
            final = statistics.iqm_interval(method.finals(metric), are_shares=is_share(metric))
            row: dict[str, Any] = {"set": label, "method": method.label, "final_iqm": final}
            for limit in ("turn_limit", "token_limit"):
                row[f"cut_by_{limit}"] = method.final_share(f"eval/sets/{label}/end/{limit}")
            rows.append(row)
    form = ".1%" if all(map(is_share, metrics.values())) else ".3g"
    return Table(rows, form, "The last evaluation on each set, as the IQM with a 95% interval.")


def pairs(
    methods: Sequence[Method], metric: str, difference: float, environments: int = 1
) -> Table:
    rows, finals = [], [method.finals(metric) for method in methods]
    tests = statistics.pairwise_p_values(
        finals, environments, lambda i, j: shared_variance(methods[i], methods[j], metric)
    )
    for (i, j), (p, corrected) in tests.items():
        x, y, chance = methods[i], methods[j], statistics.improvement(finals[i], finals[j])
        if is_reward(metric) and x.reward_settings != y.reward_settings:
            higher = "their rewards may differ"
        elif metric.startswith("eval/") and x.task_sets != y.task_sets:
            higher = "they met other tasks"
        elif min(len(x.runs), len(y.runs)) < ENOUGH_SEEDS:
            higher = "too few seeds to tell"
        elif corrected >= statistics.LEVEL:
            higher = "cannot tell"
        else:
            higher = x.label if chance.value > 0.5 else y.label
        needed = statistics.seeds_needed(
            difference, finals[i], finals[j], len(tests) * environments
        )
        row = {"x": x.label, "y": y.label, "chance_x_higher": chance, "p_value": p}
        rows.append(row | {"p_corrected": corrected, "higher": higher, "seeds_needed": needed})
    caption = (
        f"Final {metric}, with a 95% interval and a test over seeds and tasks. The seeds needed "
        f"are for a difference of {difference_text(difference, metric)}."
    )
    return Table(rows, ".2f", caption, ("x", "y", "chance_x_higher", "p_corrected", "higher"))


def leads(methods: Sequence[Method], metric: str, form: str) -> Table:
    """Has the figures of `figures.leads`. Without methods it has no rows."""
    if not methods:
        return Table([])
    rows = [
        {"method": method.label, "lead": statistics.iqm_interval(own, are_shares=False)}
        for method, own in zip(methods, leads_by_seed(methods, metric), strict=True)
    ]
    caption = (
        f"Final {metric} less that of {methods[0].label} on the same seed, as the IQM with a 95% "
        "interval. Pairing can show a gap that the test of winners cannot. Unlike that test, it "
        "is not corrected for the number of methods or for the choice of tasks."
    )
    return Table(rows[1:], form, caption)


def difference_text(difference: float, metric: str) -> str:
    return f"{100 * difference:g} points" if is_share(metric) else f"{difference:g}"


def chosen_settings(methods: Sequence[Method]) -> Table:
    keys = tuned_keys([method.runs[0] for method in methods])
    rows = [
        {"method": method.label}
        | {key: value_text(own.chosen[key]) if key in own.chosen else "" for key in keys}
        | {"settings_tried": len(own.trials), "tuning_seeds": len(own.seeds)}
        | {"at_the_edge": ", ".join(own.edges) or "no"}
        for method in methods
        if (own := method.tuning)
    ]
    return Table(rows, caption="The settings that tuning chose, on training tasks.")


def bullets(notes: Sequence[str]) -> str:
    return "".join(f"- {for_markdown(note)}\n" for note in notes)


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
