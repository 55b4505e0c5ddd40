"""Groups runs into methods, by the content of all that they depend on and not by its path."""

import collections
import dataclasses
import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from turnax.experiments.config.paths import map_paths
from turnax.experiments.core.errors import UserError, suggestion
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.studies.comparison.methods import (
    MODEL_KEYS,
    Method,
    Run,
    shown,
    telling_keys,
    value_text,
)


def with_files_named_by_content(runs: Sequence[Run]) -> list[Run]:
    """Copies of one file all get the name of the first."""
    first: dict[str, Any] = {}

    def name(run: Run, key: str) -> Any:
        hashes = sorted(x for file, x in run.sources.items() if file.startswith(f"{key}/"))
        rest = map_paths(key, run.settings[key], lambda path: "")  # such as a function's name
        return first.setdefault(json.dumps([key, hashes, rest]), run.settings[key])

    def keys(run: Run) -> set[str]:
        return {file.partition("/")[0] for file in run.sources} & run.settings.keys()

    return [_with_names(run, {key: name(run, key) for key in keys(run)}) for run in runs]


def group(runs: Sequence[Run]) -> list[Method]:
    """Each is labelled with its arm, and with as few keys as tell it from the rest."""
    runs = with_files_named_by_content(runs)
    for key in MODEL_KEYS:
        runs = _with_models_named_by_content(runs, key)
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(json.dumps([run.arm, run.settings], sort_keys=True), []).append(run)
    firsts = [own[0] for own in groups.values()]
    keys = telling_keys(firsts)

    def label(run: Run) -> str:
        values = [shown(key, run.settings[key]) for key in keys if key in run.settings]
        return ", ".join(filter(None, [run.arm, *values])) or value_text(run.config.algo.name)

    return [method for own in groups.values() for method in _by_sources(label(own[0]), own)]


def relabelled(
    by_env: Mapping[str, Sequence[Method]], rename: Mapping[str, str], omit: Sequence[str]
) -> dict[str, list[Method]]:
    """An environment that has no method left is dropped."""
    labels = {method.label for methods in by_env.values() for method in methods}
    for label in sorted({*rename, *omit} - labels):
        raise UserError(f"no method has the label {label!r}. {suggestion(label, labels)}")
    if labels <= {*omit}:
        raise UserError("every method is omitted")
    kept = {
        env: [Method(rename.get(m.label, m.label), m.runs) for m in own if m.label not in omit]
        for env, own in by_env.items()
    }
    if any(len({method.label for method in own}) < len(own) for own in kept.values()):
        raise UserError("two methods would have the same label. Omit one, or rename it too.")
    return {env: own for env, own in kept.items() if own}


def _by_sources(label: str, runs: list[Run]) -> list[Method]:
    """Runs of other versions of a user's file are not seeds of one method."""
    names = sorted({name for run in runs for name in run.sources})
    edited = [x for x in names if len({run.sources[x] for run in runs if x in run.sources}) > 1]
    groups: dict[str, list[Run]] = {}
    for run in runs:
        versions = (f"{Path(x).name} {run.sources.get(x, 'unknown')[:8]}" for x in edited)
        groups.setdefault(", ".join([label, *versions]), []).append(run)
    return [Method(*pair) for pair in groups.items()]


class _Use(NamedTuple):
    """A run's use of a model."""

    settings: str  # all of the run's others
    seed: int
    weights: str
    path: str


def _with_models_named_by_content(runs: Sequence[Run], key: str) -> list[Run]:
    uses = [
        _Use(_other_settings(run), run.config.seed, run.weights(key), run.settings.get(key, ""))
        for run in runs
    ]
    named = [use for use in uses if use.weights]
    names = _by_weights(named) | _by_earlier_method(named, MODEL_KEYS[key])
    return [
        _with_names(run, {key: names[use]}) if use.weights else run
        for run, use in zip(runs, uses, strict=True)
    ]


def _by_weights(uses: Sequence[_Use]) -> dict[_Use, str]:
    """Names a model by the first path that held it, and by its weights if that path held others."""
    first_paths: dict[str, str] = {}
    for use in uses:
        first_paths.setdefault(use.weights, use.path)
    models_at = collections.Counter(first_paths.values())
    names = {
        weights: path if models_at[path] == 1 else f"{path} {weights[:8]}"
        for weights, path in first_paths.items()
    }
    return {use: names[use.weights] for use in uses}


def _by_earlier_method(uses: Sequence[_Use], kind: str) -> dict[_Use, str]:
    """Names the models that each serve one seed, and that are the seeds of one earlier method."""
    seeds = collections.defaultdict(set)
    for use in uses:
        seeds[use.settings, use.weights].add(use.seed)
    unshared = [use for use in uses if len(seeds[use.settings, use.weights]) == 1]
    methods = {use: method for use in unshared if (method := _method_of(use.path))}
    # If one seed met two of them, it is the models that are being compared.
    met = collections.defaultdict(set)
    for use, method in methods.items():
        met[use.settings, use.seed, method].add(use.weights)
    return {
        use: f"{kind} {method}"
        for use, method in methods.items()
        if len(met[use.settings, use.seed, method]) == 1
    }


def _other_settings(run: Run) -> str:
    others = {key: value for key, value in run.settings.items() if key not in MODEL_KEYS}
    return json.dumps([run.arm, others], sort_keys=True)


def _method_of(path: str, depth: int = 8) -> str | None:
    """A checksum that the seeds of one method share, if the path holds a run."""
    if not (depth and RunFolder(Path(path)).is_run):
        return None
    run = Run(Path(path))
    models = {key: run.settings[key] for key in MODEL_KEYS if run.settings.get(key)}
    earlier = {key: _method_of(name, depth - 1) or name for key, name in models.items()}
    content = json.dumps([run.settings | earlier, run.sources], sort_keys=True)
    return f"{zlib.crc32(content.encode()):08x}"


def _with_names(run: Run, names: Mapping[str, Any]) -> Run:
    if all(run.settings[key] == name for key, name in names.items()):
        return run
    return dataclasses.replace(run, names={**run.names, **names})
