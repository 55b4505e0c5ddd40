"""Reads a sweep file, which is a config with `arms`, `grid`, `seeds` and `tune`."""

import collections
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from turnax.experiments.config import loading
from turnax.experiments.config.references import is_private, map_texts, setting_types
from turnax.experiments.config.schema import Config
from turnax.experiments.config.validation import all_keys
from turnax.experiments.config.yaml_files import read_yaml
from turnax.experiments.core import variables
from turnax.experiments.core.errors import UserError, suggestion
from turnax.experiments.core.redaction import has_secret_name, masked
from turnax.experiments.studies.sweeps.points import MethodSpec, Point, joined, refuse
from turnax.experiments.studies.sweeps.search import Setting, first_settings
from turnax.experiments.studies.sweeps.tuning import (
    DEFAULT_BUDGET,
    DEFAULT_SEEDS,
    check_tunable,
    tuning_seeds,
)

MOST_POINTS = 10_000
_COUNTS = "seeds", "tune_budget", "tune_seeds"
_OWN_KEYS = re.compile(f"({'|'.join(loading.SWEEP_KEYS)})[.=]")


class Sweep(NamedTuple):
    methods: list[MethodSpec]
    seeds: list[int | None]
    tune_seeds: list[int]
    tune_budget: int

    def points(self, settings: Mapping[str, Setting]) -> list[Point]:
        """Of the methods that `settings` names, or that need none.

        Each seed's are together, so that a sweep that is cut short has whole seeds.
        """
        ready = [method for method in self.methods if method.name in settings or not method.tune]
        return _points((m, seed, settings.get(m.name, {})) for seed in self.seeds for m in ready)

    def points_to_check(self) -> list[Point]:
        """With each setting that tuning starts from, since any of them could be chosen."""
        return _points(
            (method, seed, setting)
            for seed in self.seeds
            for method in self.methods
            for setting in first_settings(method.tune, self.tune_budget)
        )


def read_sweep(
    source: str | Path | Mapping[str, Any],
    overrides: Iterable[str] = (),
    known: Collection[str] = (),
) -> Sweep:
    """`known` has the names of the points and the methods that the sweep's folder already holds."""
    is_file = not isinstance(source, Mapping)
    given = dict(source) if isinstance(source, Mapping) else read_yaml(Path(source))
    folder = Path(str(source)).parent if is_file else Path.cwd()
    given |= {key: _read_now(key, given[key]) for key in _COUNTS if key in given}
    _check_keys(given)
    arms, axes = _arms(given.pop("arms", None)), _lists(given.pop("grid", None), "grid")
    for_all = given.pop("tune", None)
    tunes = {name: _lists(own.pop("tune", for_all), "tune") for name, own in arms.items()}
    tunes = {name: {k: _read_now(k, x) for k, x in own.items()} for name, own in tunes.items()}
    overrides = list(overrides)
    if own := list(filter(_OWN_KEYS.match, overrides)):
        raise UserError(f"{own[0].partition('=')[0]} goes in the sweep file, and is no override")
    if (seeds := given.pop("seeds", None)) is not None:
        if "seed" in axes:
            raise UserError("give seeds, or seed in the grid, and not both")
        axes["seed"] = _seeds(seeds)
    if not axes and None in arms and not tunes[None]:
        raise UserError("there is nothing to sweep: add a grid, arms, seeds or tune")
    budget, tune_seeds = _tuning_sizes(given, any(tunes.values()))
    methods = len(arms) * math.prod(len(axes[key]) for key in axes if key != "seed")
    if (size := methods * (len(axes.get("seed", [None])) + budget * tune_seeds)) > MOST_POINTS:
        raise UserError(f"the sweep has {size:,} points, and the limit is {MOST_POINTS:,}")

    base, changes = loading.normalised(given, folder), loading.parse_overrides(overrides)
    arm_layers = {name: loading.normalised(own, folder) for name, own in arms.items()}
    for name, layer in arm_layers.items():
        setters = {"the grid": _keys(axes, folder), "tune": _keys(tunes[name], folder)}
        _check_set_once(setters | {f"the arm {name}": set(loading.flatten(layer))}, changes)

    seeds, specs = axes.pop("seed", [None]), []
    for arm, *values in itertools.product(arms, *axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        layers = base, arm_layers[arm], loading.normalised(chosen, folder), changes
        config = functools.partial(_config, layers, folder)
        named = [MethodSpec(*names, tunes[arm], config) for names in _names(arm, chosen, axes)]
        specs.append(next((x for x in named if _is_known(x, seeds, known)), named[0]))
    sweep = Sweep(specs, seeds, tuning_seeds(tune_seeds), budget)
    points = sweep.points_to_check()
    if shared := sorted({point.config.seed for point in points} & {*sweep.tune_seeds}):
        raise UserError(f"the seed {shared[0]} is kept for tuning")
    return sweep._replace(methods=[check_tunable(method, budget) for method in specs])


def _read_now(key: str, value: Any) -> Any:
    """Reads the variables that hold numbers which the sweep itself must know."""
    if is_private(key) and has_secret_name((key,)):
        return value

    def read(text: str, _: object) -> Any:
        number = variables.value_of(text, key, setting_types(key))
        return text if isinstance(number, str) else number

    return map_texts(read, key, value)


def _names(
    arm: str | None, chosen: Mapping[str, Any], axes: Mapping[str, list[Any]]
) -> Iterator[tuple[str, str | None]]:
    """Yields a method's name and label, and then the others that a stored sweep may have given it.

    A secret is in no name, so its place in the grid stands for it. A point must keep its folder
    even if another release took other values for secrets.
    """

    def hiding(hidden: Collection[str]) -> tuple[str, str | None]:
        numbers = [f"{key} {axes[key].index(chosen[key]) + 1}" for key in hidden]
        label = ", ".join(filter(None, [arm, *numbers])) if hidden else arm
        return joined(label, {key: x for key, x in chosen.items() if key not in hidden}), label

    secret = [key for key, value in chosen.items() if masked(value, (key,)) != value]
    yield hiding(secret)
    doubtful = [key for key in chosen if key in secret or has_secret_name((key,))]
    for count in range(len(doubtful) + 1):
        yield from map(hiding, itertools.combinations(doubtful, count))


def _is_known(method: MethodSpec, seeds: Sequence[int | None], known: Collection[str]) -> bool:
    return method.name in known or any(method.folder_name(seed, {}) in known for seed in seeds)


def _config(
    layers: Sequence[loading.Layer], folder: Path, seed: int | None, setting: Setting
) -> Config:
    own = loading.normalised(setting | ({} if seed is None else {"seed": seed}), folder)
    # No layer resets another, or some points would lose a setting that the rest keep.
    merge = functools.partial(loading.merge, renaming_resets=False)
    return loading.load_config(functools.reduce(merge, [*layers, own]))


def _points(wanted: Iterable[tuple[MethodSpec, int | None, Setting]]) -> list[Point]:
    points, problems = [], {}
    for method, seed, setting in wanted:
        try:
            points.append(method.point(seed, setting))
        except UserError as error:
            problems[method.folder_name(seed, setting)] = str(error)
    refuse(problems)
    names = collections.Counter(point.name.casefold() for point in points)
    if twice := [name for name, count in names.items() if count > 1]:
        raise UserError(f"the point {twice[0]} comes twice")
    return points


def _keys(lists: Mapping[str, list[Any]], folder: Path) -> set[str]:
    """In full, so that `algo` and `algo.name` are one."""
    return set(loading.flatten(loading.normalised({k: x[0] for k, x in lists.items()}, folder)))


def _check_set_once(setters: Mapping[str, set[str]], overrides: loading.Layer) -> None:
    if fixed := sorted(set().union(*setters.values()) & loading.flatten(overrides).keys()):
        raise UserError(f"{fixed[0]} is swept, so an override would make its points the same")
    for first, second in itertools.combinations(setters, 2):
        if twice := sorted(setters[first] & setters[second]):
            raise UserError(f"{twice[0]} is set by {first}, and by {second}")


def _arms(given: Any) -> dict[str | None, loading.Layer]:
    if given is None:
        return {None: {}}
    arms = given.values() if isinstance(given, dict) else ()
    if not (arms and all(isinstance(arm, dict | None) for arm in arms)):
        raise UserError("arms must give each name its keys, as in `arms: {slow: {steps: 10}}`")
    return {str(name): _check_keys(dict(own or {})) for name, own in given.items()}


def _check_keys(given: loading.Layer) -> loading.Layer:
    """A config's own message would not know the keys of a sweep."""
    known = [*loading.SWEEP_KEYS, "extends", *(field.name for field in dataclasses.fields(Config))]
    for key in (str(key).partition(".")[0] for key in given):
        if key not in known and not any(name.endswith(f".{key}") for name in all_keys(Config)):
            raise UserError(f"unknown key {key!r}. {suggestion(key, known)}")
    if isinstance(given.get("seed"), list):
        raise UserError("seed takes one number. Did you mean 'seeds'?")
    return given


def _lists(given: Any, where: str) -> dict[str, list[Any]]:
    if not isinstance(given, dict | None):
        example = f"{where}: {{rl.learning_rate: [3e-4, 1e-3]}}"
        raise UserError(f"{where} must give each key a list, as in `{example}`")
    axes = loading.flatten(given or {})
    for key, values in axes.items():
        if key in loading.SWEEP_KEYS:
            raise UserError(f"{key} goes at the top of the sweep file, and not under {where}")
        if not (values and isinstance(values, list)):
            shown = masked(values, (key,))
            raise UserError(f"{where}.{key} must be a list with at least one value, not {shown!r}")
        _check_distinct(values, f"{where}.{key}")
    return axes


def _check_distinct(values: Sequence[Any], where: str) -> None:
    places: dict[str, int] = {}  # and not the values, which may be secrets
    for place, value in enumerate(values, 1):
        if (first := places.setdefault(repr(value), place)) != place:
            raise UserError(f"in {where}, a value comes twice, at places {first} and {place}")


def _seeds(given: Any) -> list[Any]:
    if given and isinstance(given, list):
        _check_distinct(given, "seeds")
        return given
    if type(given) is not int or not 0 < given <= MOST_POINTS:
        raise UserError(f"seeds must be a list, or how many there are, not {given!r}")
    return list(range(given))


def _tuning_sizes(given: dict[str, Any], is_tuned: bool) -> list[int]:
    """Takes `tune_budget` and `tune_seeds` out of the file's keys."""
    sizes = []
    for key, default in [("tune_budget", DEFAULT_BUDGET), ("tune_seeds", DEFAULT_SEEDS)]:
        if key in given and not is_tuned:
            raise UserError(f"{key} needs tune, which lists the values to start from")
        sizes.append(size := given.pop(key, default))
        if type(size) is not int or size < 1:
            raise UserError(f"{key} must be a whole number, 1 or more, and not {size!r}")
    return sizes if is_tuned else [0, 0]
