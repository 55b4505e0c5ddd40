"""`turnax compare`: figures and tables from runs, sweeps and results files."""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from turnax.experiments.core.buckets import taking_urls
from turnax.experiments.core.errors import UserError, suggestion
from turnax.experiments.core.files import local_path, write_text, writing_to
from turnax.experiments.runs import style
from turnax.experiments.runs.formatting import RETURN, SUCCESS
from turnax.experiments.runs.scores import choosing_metric
from turnax.experiments.runs.style import Panel
from turnax.experiments.studies.comparison import figures, tables
from turnax.experiments.studies.comparison.caveats import caveats, listed
from turnax.experiments.studies.comparison.data import data_tables
from turnax.experiments.studies.comparison.finding import find_runs
from turnax.experiments.studies.comparison.grouping import (
    group,
    relabelled,
    with_files_named_by_content,
)
from turnax.experiments.studies.comparison.methods import (
    BUDGET_COLUMNS,
    Method,
    Run,
    is_share,
    is_success,
    random_play,
    set_metrics,
    telling_keys,
    value_text,
)
from turnax.experiments.studies.comparison.results_file import write_results

_MOST_PAIRED = 24  # methods


@taking_urls("folders", "out", with_weights=False)
def compare(
    folders: Iterable[str | Path] | str | Path,
    out: str | Path,
    *,
    metric: str | None = None,
    heatmap: Sequence[str] | None = None,
    difference: float | None = None,
    rename: Mapping[str, str] | None = None,
    omit: Sequence[str] = (),
    each_seed: bool = False,
    columns: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """One comparison for each environment, in a folder of its own if there are several.

    The metric is by default success, or the return in an environment without verdicts.
    Each has the `folder`, the rows of the `summary`, the `pairs` and the `tuning`, the `notes`,
    and the `text`. `difference` is that for which it works out the seeds needed. `rename` and
    `omit` name methods by the labels that they would otherwise have. `each_seed` draws every run's
    curve, and `columns` are those of `summary.tex`.
    """
    if difference is not None and not 0 < difference < math.inf:
        raise UserError(f"the difference must be above 0, and not {difference}")
    out = local_path(out)
    runs, unfinished = find_runs([folders] if isinstance(folders, str | Path) else folders)
    notes = [f"Left out as unfinished: {listed(unfinished)}."] if unfinished else []
    if not runs:
        raise UserError(f"no run has finished: {listed(unfinished)}. Resume each with its command.")
    by_env: dict[str, list[Run]] = {}
    for run in with_files_named_by_content(runs):
        by_env.setdefault(value_text(_environment(run)), []).append(run)
    metrics = {
        env: metric or choosing_metric(row for run in own for row in run.all_rows)
        for env, own in by_env.items()
    }
    for env, own in list(by_env.items()):
        if silent := [run.path.name for run in own if not run.has_final(metrics[env])]:
            notes.append(f"Left out for want of {metrics[env]}: {listed(silent)}.")
        by_env[env] = [run for run in own if run.has_final(metrics[env])]
    if not (by_env := {env: own for env, own in by_env.items() if own}):
        known, wanted = (
            {name for row in runs[0].rows for name in row if "/" in name},
            metric or SUCCESS,
        )
        raise UserError(f"no run logged {wanted} in its last stage. {suggestion(wanted, known)}")

    planned = []
    grouped = {env: group(own) for env, own in by_env.items()}
    for env, chosen in relabelled(grouped, rename or {}, omit).items():
        methods, copies = _without_copies(chosen)
        folder = out / (re.sub(r"[^\w-]+", "_", env) if len(by_env) > 1 else "")
        keys = _heat_map_keys(methods, heatmap)
        if (difference or 0) > 1 and is_share(metrics[env]):
            raise UserError(
                f"{metrics[env]} is a share, so write 0.05 for a difference of 5 points"
            )
        planned.append((methods, folder, metrics[env], keys, notes + copies))
    with writing_to(out):
        return [
            write_comparison(*own, difference, len(planned), each_seed, columns) for own in planned
        ]


def _environment(run: Run) -> str:
    source = run.config.task_source
    return str(run.settings.get("env.name") or (source.name if source else "none"))


def write_comparison(
    methods: Sequence[Method],
    out: Path,
    metric: str,
    heat_map_keys: Sequence[str] = (),
    left_out: Sequence[str] = (),
    difference: float | None = None,
    environments: int = 1,
    each_seed: bool = False,
    columns: Sequence[str] = (),
) -> dict[str, Any]:
    """`left_out` says which runs were. The tests are corrected for that many `environments`."""
    is_paired = 1 < len(methods) <= _MOST_PAIRED
    share_seeds = len({frozenset(method.seeds) for method in methods}) == 1
    difference = difference or _usual_difference(methods, metric)
    form = ".1%" if is_success(metric) else ".5g" if metric == RETURN else ".3g"
    made = {
        "summary": tables.summary(methods, metric, form, columns),
        "sets": tables.sets(methods),
        "pairs": tables.pairs(methods if is_paired else [], metric, difference, environments),
        "leads": tables.leads(methods if is_paired and share_seeds else [], metric, form),
        "tuning": tables.chosen_settings(methods),
    }
    data = data_tables(methods, metric)
    curves = functools.partial(figures.curves, methods, each_seed=each_seed)
    drawn: dict[str, dict[str, Panel]] = {
        "curves": {name: curves(metric, budget) for budget, name in BUDGET_COLUMNS.items()},
        "set_curves": {label: curves(own) for label, own in set_metrics(methods).items()},
        "final": {"": figures.final_scores(methods, metric)},
        "leads": {"": figures.leads(methods, metric)} if is_paired and share_seeds else {},
        "improvement": {"": figures.improvements(methods, metric, made["pairs"])}
        if is_paired
        else {},
        "pass_at_k": {"": figures.pass_at_k(methods)} if data["pass_at_k"].rows else {},
        "heatmap": {"": figures.heat_map(methods, metric, heat_map_keys)} if heat_map_keys else {},
        "sensitivity": figures.sensitivity(methods),
    }
    warnings = [*left_out, *caveats(methods)]
    notes = [*warnings, *_remarks(methods, metric, made["pairs"], difference)]

    out.mkdir(parents=True, exist_ok=True)
    if (out / "comparison.md").exists():  # its files could pass for part of this one
        _remove_earlier(out, drawn, made, data)
    for name, table in made.items():
        if table.rows:
            table.write(out / name, warnings)
    for name, table in data.items():
        if table.rows:
            table.write_csv(out / name)
    for name, panels in drawn.items():
        if panels:
            caption = _caption(name, methods, metric, each_seed)
            style.write_figure(panels, out / name, [caption, *warnings])
    write_results(methods, metric, out / "results.json")
    shown = [table.markdown() for table in made.values() if table.rows]
    text = "\n".join(filter(None, [*shown, tables.bullets(notes)]))
    images = "".join(f"\n![{name}]({name}.png)\n" for name, panels in drawn.items() if panels)
    write_text(out / "comparison.md", text + images)
    rows = {name: table.data() for name, table in made.items()}
    return {"folder": str(out), **rows, "notes": notes, "text": text}


def _caption(figure: str, methods: Sequence[Method], metric: str, each_seed: bool) -> str:
    counts = sorted({len(method.runs) for method in methods})
    seeds = f"{counts[0]} to {counts[-1]}" if counts[1:] else str(counts[0])
    iqm = f"the interquartile mean over {seeds} seeds"
    name = figures.name_of(metric, methods)
    spread = "a thin line is one seed" if each_seed else "a band is its 95% interval"
    return {
        "curves": f"The {name} during training. A line is {iqm}, and {spread}.",
        "set_curves": f"The score on each evaluation set. A line is {iqm}, and {spread}.",
        "final": f"The final {name}: {iqm}, its 95% interval, and a dot for each seed.",
        "leads": f"The final {name}, less that of {methods[0].label} on the same seed: {iqm}, its "
        "95% interval, and a dot for each seed. The intervals are not corrected for their number.",
        "improvement": "The probability that a run of X ends above a run of Y. A star marks a pair "
        "whose corrected p-value is below 0.05.",
        "pass_at_k": f"pass@k after training. A line is {iqm}, and a band is its 95% interval.",
        "heatmap": f"The final {name}, as {iqm}.",
        "sensitivity": "Each value's tuning score, at the best of the other keys. A dot is one "
        "tuning seed, and a ring marks the choice.",
    }[figure]


def _usual_difference(methods: Sequence[Method], metric: str) -> float:
    largest = max(abs(float(method.finals(metric).mean())) for method in methods)
    return 0.05 if is_share(metric) else float(f"{0.05 * (largest or 1):.1g}")


def _remarks(
    methods: Sequence[Method], metric: str, pairs: tables.Table, difference: float
) -> Iterator[str]:
    """What is worth knowing, and casts no doubt on the figures."""
    if scores := random_play(methods, metric):
        form = ".1%" if is_share(metric) else ".3g"
        yield "Random play scores {} [{}, {}].".format(*(format(x, form) for x in scores))
    if needed := [row["seeds_needed"] for row in pairs.rows if row["seeds_needed"]]:
        gap = tables.difference_text(difference, metric)
        yield (
            f"To detect a difference of {gap} between any two methods, four times in five, "
            f"would take about {max(needed):,} seeds each."
        )
    if len(methods) > _MOST_PAIRED:
        yield f"Over {_MOST_PAIRED} methods are not compared in pairs."
    lacking = [m.label for m in methods if not all(run.pass_at_k() for run in m.runs)]
    if lacking and metric != RETURN:
        yield f"No pass@k for {listed(lacking)}. Train with eval.pass_k, or run turnax eval."


def _remove_earlier(
    out: Path, drawn: Iterable[str], made: Iterable[str], data: Iterable[str]
) -> None:
    kinds = "png", "pdf", "txt"
    patterns = [f"{x}.{end}" for n in drawn for x in (n, f"panels/{n}_*") for end in kinds]
    patterns += [f"{name}.{end}" for name in made for end in ("md", "csv", "tex")]
    for pattern in [*patterns, *(f"{name}.csv" for name in data)]:
        for path in out.glob(pattern):
            path.unlink()


def _without_copies(methods: list[Method]) -> tuple[list[Method], list[str]]:
    """A seed that was run twice is no more evidence than once."""
    kept = [
        Method(m.label, list({run.config.seed: run for run in m.runs}.values())) for m in methods
    ]
    twice = [m.label for m, own in zip(methods, kept, strict=True) if len(own.runs) < len(m.runs)]
    return kept, [f"A seed that comes twice is counted once in: {listed(twice)}."] if twice else []


def _heat_map_keys(methods: Sequence[Method], asked: Sequence[str] | None) -> list[str]:
    """By default those of a sweep over exactly two."""
    known = {key for method in methods for key in method.settings}
    keys = telling_keys([method.runs[0] for method in methods])
    if asked is not None:
        keys = [
            next((k for k in (f"{key}.name", f"{key}.mode") if k in known), key) for key in asked
        ]
        for key in sorted({*keys} - known):
            raise UserError(f"the runs have no key {key!r}. {suggestion(key, known)}")
    cells = {repr([method.settings.get(key) for key in keys]) for method in methods}
    if len({*keys}) == len(keys) == 2 and len(cells) == len(methods):
        return keys
    if asked is not None:
        raise UserError(
            "a heat map needs two keys that tell all the methods apart. Give fewer runs."
        )
    return []
