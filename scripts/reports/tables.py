"""The reports' tables, from their result files."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from turnax.experiments.core.statistics import iqm_interval

Record = Mapping[str, Any]


def markdown(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def presets(**files: Sequence[Record]) -> str:
    """Tabulates the runs that `run_presets.py` has measured."""
    columns = ["Preset", "Seed", "Before RL", "At the end", "Gain, points", "Random play"]
    rows = [_preset_row(run) for runs in files.values() for run in runs]
    return markdown([*columns, "Valid calls"], rows)


def baselines(**checks: Record) -> str:
    """Tabulates the scripted policies that `turnax check-env --json` has scored."""
    names = {
        "constant": "Best constant",
        "random": "Random",
        "greedy": "Greedy rule",
        "expert": "Expert",
    }
    rows = []
    for env, check in checks.items():
        scores = check["baselines"]
        shares = [f"{scores[name]['success']:.1%}" if name in scores else "" for name in names]
        rows.append([env, str(scores["expert"]["tasks"]), *shares])
    return markdown(["Task", "Held-out tasks", *names.values()], rows)


def h100(**files: Record) -> str:
    """Tabulates what `estimate_h100.py` has counted and worked out."""
    (figures,) = files.values()
    models = {"Qwen2.5-1.5B": figures} | figures["larger"]
    tables = [
        f"**{name}**, {own['rows']} rows a device:\n\n{_h100(own)}\n"
        for name, own in models.items()
    ]
    return f"{''.join(tables)}That is commit {figures['commit'][:7]}, with JAX {figures['jax']}.\n"


def _h100(figures: Record) -> str:
    programs = [figures[name] for name in ("decoding", "prefill", "update")]
    lines = {
        "waits": ("Waits for the host", "{}"),
        "kernels": ("Kernels", "{:,}"),
        "collectives": ("Collectives", "{}"),
        "cache_reads": ("Times that the keys and values are read", "{:.2f}"),
        "weight_copies": ("Share of the layers' weights that is copied", "{:.0%}"),
        "gb_moved": ("Memory traffic, GB", "{:.1f}"),
        "temporary_gb": ("Temporary memory, GB", "{:.1f}"),
        "seconds": ("Seconds, estimated", "{:.4f}"),
        "tokens_per_second": ("Sampled tokens a second, estimated", "{:,.0f}"),
        "share_of_peak": ("Share of the peak, estimated", "{:.0%}"),
        "share_of_peak_if_fused": ("The same with a fused attention kernel", "{:.0%}"),
    }
    rows = [
        [label, *(form.format(own[key]) if key in own else "" for own in programs)]
        for key, (label, form) in lines.items()
    ]
    return markdown(["", "A pass of decoding", "A pass of prefill", "A micro-batch"], rows)


def memory(**plans: Record) -> str:
    """Tabulates the gigabytes that `turnax memory --json` has planned for each device."""
    parts = {
        "weights": "Weights",
        "optimizer": "Optimiser",
        "update": "Update",
        "kv_cache": "Cache",
    }
    rows = [
        [name, *(f"{plan['parts'][part]:.1f}" for part in parts), f"{plan['per_device_gb']:.1f}"]
        for name, plan in plans.items()
    ]
    return markdown(["Plan", *parts.values(), "Most at once"], rows)


def verdicts(**results: Record) -> str:
    """Tabulates the parts of a reproduction's `result.json`, and what it measured besides."""
    (result,) = results.values()
    rows = [[x["claim"], _measured(x), x["verdict"]] for x in result["parts"]]
    rows += [[f"Besides: {x['claim']}", _measured(x), x["verdict"]] for x in result["besides"]]
    table = markdown(["Part", "Measured", "Verdict"], rows)
    runs = f"That is over {len(result['seeds'])} seeds, at commit {result['commit'][:7]}."
    rates = {_chosen(tuning) for tuning in result["tuning"].values()}
    tuned = [f"Tuning chose a rate of {rates.pop()} for every arm."] if len(rates) == 1 else []
    return f"{table}\n{' '.join([runs, *tuned, *result['warnings']])}\n"


def comparison(**files: Record) -> str:
    """Tabulates final success, from the `results.json` of a comparison on each task."""
    columns = ["Algorithm"]
    rows: dict[str, list[str]] = {}
    for task, results in files.items():
        columns += [task, "Worst and best seed", "Learning rate"]
        for method in results["methods"]:
            finals = np.array([run["rows"][-1]["eval/success"] for run in method["runs"]])
            value, low, high = (100 * float(x) for x in iqm_interval(finals, are_shares=True))
            rows.setdefault(method["label"], []).extend([
                f"{value:.1f}% [{low:.1f}, {high:.1f}]",
                f"{100 * finals.min():.0f}, {100 * finals.max():.0f}",
                _chosen(method["tuning"]),
            ])  # fmt: skip
    return markdown(columns, ([label, *cells] for label, cells in rows.items()))


def _measured(part: Record) -> str:
    low, high = part["interval"]
    text = f"{part['measure']}: {part['measured']:.3f} [{low:.3f}, {high:.3f}]"
    return text[0].upper() + text[1:].replace("[-", "[\N{MINUS SIGN}")


def _chosen(tuning: Record) -> str:
    return ", ".join(f"{value:g}" for value in tuning["chosen"].values())


def _preset_row(run: Record) -> list[str]:
    before, after = run["before"], run["after"]
    has_rl = after["step"] > 0
    low, high = 100 * after["success_low"], 100 * after["success_high"]
    ends = [before, after] if has_rl else [after]
    return [
        f"`{' '.join([run['preset'], *run['overrides']])}`",
        str(run["seed"]),
        f"{before['success']:.1%}" if has_rl else "",
        f"{after['success']:.1%} [{low:.1f}, {high:.1f}]",
        _gain(after) if has_rl else "",
        f"{after['random/success']:.1%}" if "random/success" in after else "",
        " → ".join(f"{x['metrics/valid_calls']:.0%}" for x in ends if "metrics/valid_calls" in x),
    ]


def _gain(figures: Record) -> str:
    gain, low, high = (100 * figures[f"gain{end}"] for end in ("", "_low", "_high"))
    return f"{gain:+.1f} [{low:+.1f}, {high:+.1f}]".replace("-", "\N{MINUS SIGN}")
