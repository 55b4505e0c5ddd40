"""Groups runs into methods, by the content of all that they depend on and not by its path."""

import collections
import dataclasses
import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from turnax.experiments.config.paths import map_paths
from turnax.experiments.config.schema import TINY
from turnax.experiments.core.errors import UserError, suggestion
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.studies.comparison.methods import Method, Run, shown, telling_keys

# The keys that may name a model or another run, with what a label calls one that varies by seed.
_MODELS = {
    "policy.name": "warm start",
    "sft.teacher": "teacher",
    "rl.teacher": "teacher",
    "rl.judge.name": "judge",
}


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
    for key in _MODELS:
        runs = _with_models_named_by_content(runs, key)
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(json.dumps([run.arm, run.settings], sort_keys=True), []).append(run)
    firsts = [own[0] for own in groups.values()]
    keys = telling_keys(firsts)

    def label(run: Run) -> str:
        values = [shown(key, run.settings[key]) for key in keys if key in run.settings]
        return ", ".join(filter(None, [run.arm, *values])) or run.config.algo.name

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


def _with_models_named_by_content(runs: Sequence[Run], key: str) -> list[Run]:
    """A model that a method's seeds share is known by its weights.

    Where each seed has its own, from the seeds of an earlier method, it is known by that method.
    """
    weights = {id(run): _weights(run, key) for run in runs}
    first_path: dict[str, str] = {}
    at_path: dict[str, set[str]] = collections.defaultdict(set)
    seeds: dict[tuple[str, str], set[int]] = collections.defaultdict(set)
    for run in (run for run in runs if weights[id(run)]):
        path = first_path.setdefault(weights[id(run)], run.settings[key])
        at_path[path].add(weights[id(run)])
        seeds[_other_settings(run), weights[id(run)]].add(run.config.seed)

    def earlier_method(run: Run) -> str | None:
        is_shared = len(seeds[_other_settings(run), weights[id(run)]]) > 1
        return None if is_shared else _method_of(run.settings[key])

    earlier = {id(run): earlier_method(run) for run in runs if weights[id(run)]}
    rivals: dict[Any, set[str]] = collections.defaultdict(set)  # the models that one seed met
    for run in (run for run in runs if earlier.get(id(run))):
        rivals[_other_settings(run), earlier[id(run)], run.config.seed].add(weights[id(run)])

    def name(run: Run) -> str:
        own, method = weights[id(run)], earlier[id(run)]
        if method and len(rivals[_other_settings(run), method, run.config.seed]) == 1:
            return f"{_MODELS[key]} {method}"
        path = first_path[own]
        return path if len(at_path[path]) == 1 else f"{path} {own[:8]}"

    return [_with_names(run, {key: name(run)} if weights[id(run)] else {}) for run in runs]


def _weights(run: Run, key: str) -> str:
    """What stands for the weights that the key named, or nothing if it named none."""
    if run.settings.get(key) in (None, TINY):
        return ""
    stored = {"policy.name": run.info.get("base_weights")} | run.info.get("models", {})
    return str(stored.get(key) or run.settings[key])


def _other_settings(run: Run) -> str:
    others = {key: value for key, value in run.settings.items() if key not in _MODELS}
    return json.dumps([run.arm, others], sort_keys=True)


def _method_of(path: str, depth: int = 8) -> str | None:
    """A checksum that the seeds of one method share, if the path holds a run."""
    if not (depth and RunFolder(Path(path)).is_run):
        return None
    run = Run(Path(path))
    models = {key: run.settings[key] for key in _MODELS if run.settings.get(key)}
    earlier = {key: _method_of(name, depth - 1) or name for key, name in models.items()}
    content = json.dumps([run.settings | earlier, run.sources], sort_keys=True)
    return f"{zlib.crc32(content.encode()):08x}"


def _with_names(run: Run, names: Mapping[str, Any]) -> Run:
    if all(run.settings[key] == name for key, name in names.items()):
        return run
    return dataclasses.replace(run, names={**run.names, **names})
