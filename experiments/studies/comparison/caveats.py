"""What a reader must know before trusting a comparison."""

from collections.abc import Iterator, Sequence

from turnax.experiments.config.schema import ADAMW_DEFAULTS, STAGE_NAMES
from turnax.experiments.core.statistics import ENOUGH_SEEDS
from turnax.experiments.runs.formatting import decoding_text, skipped_note
from turnax.experiments.studies.comparison.methods import (
    Method,
    decodings,
    telling_keys,
    tuned_keys,
    value_text,
    varying_keys,
)
from turnax.experiments.studies.comparison.results_file import StoredRun
from turnax.experiments.tasks.pools import HELD_OUT

_SAME_BUDGET = 1.05  # the largest ratio that goes unremarked


def caveats(methods: Sequence[Method]) -> Iterator[str]:
    if few := [f"{m.label} ({len(m.runs)})" for m in methods if len(m.runs) < ENOUGH_SEEDS]:
        yield f"Too few seeds to tell, since it takes {ENOUGH_SEEDS}: {listed(few)}."
    for budget in ("rollouts", "steps"):
        least, most = (end(methods, key=lambda m, b=budget: m.total(b)) for end in (min, max))  # type: ignore[misc]
        if most.total(budget) > _SAME_BUDGET * least.total(budget):
            yield (
                f"The budgets differ: {most.label} had {most.total(budget):,.0f} {budget}, and "
                f"{least.label} {least.total(budget):,.0f}. Compare curves, and not final scores."
            )
    yield from tuning_caveats(methods)
    marks = [(method.settings, method.runs[0].sources) for method in methods]
    if same := [m.label for m, mark in zip(methods, marks, strict=True) if marks.count(mark) > 1]:
        yield f"Some methods differ in name alone: {listed(same)}."
    firsts = [method.runs[0] for method in methods]
    labelled = [*telling_keys(firsts), "algo.name", "algo.advantage", "algo.loss", "algo.reduction"]
    labelled += ["algo.selector", *tuned_keys(firsts), *_adamw_defaults(methods)]
    unlabelled = [
        f"{key} ({' or '.join(values)})"
        for key in varying_keys(firsts)
        for values in [sorted({value_text(m.settings[key]) for m in methods if key in m.settings})]
        if key not in labelled and len(values) > 1
    ]
    if unlabelled:
        keys = "; ".join(unlabelled)  # all of them, since any one may explain a gap
        yield f"The methods also differ in keys that their labels leave out: {keys}."
    for key in varying_keys(firsts):
        if key in ("eval.tasks", "eval.samples", "eval.split"):
            values = sorted({value_text(method.settings[key]) for method in methods})
            yield f"They were not evaluated alike: {key} is {' or '.join(values)}."
    runs = [run for method in methods for run in method.runs]
    if len({run.config.eval_temperature for run in runs}) > 1:
        yield f"They were not evaluated alike: {decodings(methods, decoding_text)}."
    for key, what in [
        ("commit", "come from different commits"),
        ("devices", "ran on different devices"),
    ]:
        if len({str(run.info.get(key)) for run in runs}) > 1:
            yield f"The runs {what}."
    if len({isinstance(run, StoredRun) for run in runs}) > 1:
        yield "Some runs come from a results file, so their seconds may be another machine's."
    if lost := [(m.label, n) for m in methods if (n := sum(r.lost_episodes() for r in m.runs))]:
        counts = listed([f"{count:,} of {label}" for label, count in lost])
        yield f"Episodes were lost to errors, and are failures unless they had a verdict: {counts}."
    if edited := [
        m.label for m in methods if any(run.info.get("accepted_changes") for run in m.runs)
    ]:
        yield f"Changes to code or data were accepted in runs of: {listed(edited)}."
    for kind in sorted({run.evaluated_on for run in runs} - {HELD_OUT}):
        yield f"Some runs were evaluated on {kind}."
    if skipping := [m.label for m in methods if any(skipped_note(run.rows) for run in m.runs)]:
        yield f"Updates that were not finite were skipped in: {listed(skipping)}."
    hacked = [
        m.label
        for m in methods
        if any(r.get("alarm/reward_hacking") for run in m.runs for r in run.rows)
    ]
    if hacked:
        yield f"The reward-hacking alarm fired in runs of: {listed(hacked)}."


def tuning_caveats(methods: Sequence[Method]) -> Iterator[str]:
    tuned = {method.label: method.tuning for method in methods if method.tuning}
    if not tuned and len({method.algorithm for method in methods}) > 1:
        yield "The algorithms were not tuned, so their settings may suit one better than another."
    if len({m.tuning and (len(m.tuning.trials), len(m.tuning.seeds)) for m in methods}) > 1:
        runs = [len(m.tuning.trials) * len(m.tuning.seeds) if m.tuning else 0 for m in methods]
        counts = listed([f"{m.label} ({n} runs)" for m, n in zip(methods, runs, strict=True)])
        yield f"The methods were not tuned alike: {counts}."
    if edges := [f"{name} ({', '.join(own.edges)})" for name, own in tuned.items() if own.edges]:
        yield f"The best setting is at the edge of those tried: {listed(edges)}."
    if flat := [name for name, own in tuned.items() if not own.learns]:
        yield f"In tuning, no setting clearly learned: {listed(flat)}."
    if unstable := [name for name, own in tuned.items() if own.chosen in own.collapsed]:
        yield f"In tuning, every setting collapsed on some seed: {listed(unstable)}."
    if stale := [name for name, own in tuned.items() if not own.is_current]:
        yield f"A later search is unfinished, and may choose another setting: {listed(stale)}."
    if failed := [name for name, own in tuned.items() if not all(x for _, x in own.trials)]:
        yield f"Some tuning runs failed, and their settings were passed over: {listed(failed)}."


def listed(names: Sequence[str]) -> str:
    return "; ".join(names[:6]) + (f"; and {len(names) - 6} more" if names[6:] else "")


def _adamw_defaults(methods: Sequence[Method]) -> Iterator[str]:
    """Yields the keys that can differ only because AdamW has a default for them."""
    for stage in STAGE_NAMES:
        sections = [method.runs[0].config.stage(stage) for method in methods]
        for key, default in ADAMW_DEFAULTS.items():
            if all(getattr(section, key) in (None, default) for section in sections):
                yield f"{stage}.{key}"
