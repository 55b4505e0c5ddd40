"""From a preset or a file, and overrides, to a `Config`: dictionary merges, then one validation."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from turnax.experiments.config.algorithms import complete_algorithm
from turnax.experiments.config.paths import located
from turnax.experiments.config.schema import AlgoConfig, Config, EnvConfig
from turnax.experiments.config.stored import read_stored
from turnax.experiments.config.validation import checked
from turnax.experiments.config.yaml_files import parse_yaml, read_yaml
from turnax.experiments.core.errors import UserError, suggestion
from turnax.experiments.core.redaction import HIDDEN, expanded, masked

Layer = dict[str, Any]

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("presets/*.yaml"))}

SWEEP_KEYS = "arms", "grid", "seeds", "tune", "tune_budget", "tune_seeds"
# `algo: grpo` is short for `algo: {name: grpo}`.
_SHORTHANDS = dict.fromkeys(["env", "policy", "algo", "preference.algo", "rl.judge"], "name") | {
    "curriculum": "mode"
}
# Sections that pass their other keys on, as `options`.
_OPEN = {"env": EnvConfig, "algo": AlgoConfig, "preference.algo": AlgoConfig}


def load_config(source: str | Path | Mapping[str, Any], overrides: Iterable[str] = ()) -> Config:
    """Reads a preset's name, a YAML file or a dictionary, and applies `key=value` overrides."""
    layer = merge(_read(source), parse_overrides(overrides))
    if found := [key for key in SWEEP_KEYS if key in layer]:
        raise UserError(f"{found[0]} goes at the top of a sweep file, which `turnax sweep` runs")
    layer = _map_open(layer, lambda s, key: s if key == "env" else complete_algorithm(s, key))
    return from_dict(layer)


def load_env_config(source: str | Path, overrides: Iterable[str] = ()) -> EnvConfig:
    """What `env` may name, or the `env` of a YAML file, with `env.key=value` overrides."""
    changes = parse_overrides(overrides)
    if other := [key for key in flatten(changes) if not key.startswith("env.")]:
        raise UserError(f"{other[0]} is not an environment's option. Write env.{other[0]}.")
    is_file = Path(source).suffix.lower() in (".yaml", ".yml")
    section = merge(_read(source if is_file else {"env": source}), changes).get("env")
    if not isinstance(section, dict):
        raise UserError(f"{source} names no env")
    config: EnvConfig = checked(EnvConfig, _gathered(section, "env"), "env")
    return config


def read_changes(path: Path | None, overrides: Iterable[str]) -> Layer:
    """Part of a config in a file, and overrides of that."""
    layer = normalised(read_yaml(path), path.parent) if path else {}
    return merge(layer, parse_overrides(overrides))


def parse_overrides(overrides: Iterable[str]) -> Layer:
    layer: Layer = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.split(".")):
            raise UserError(f"expected key=value, such as steps=10, and got {override!r}")
        nested = parse_yaml(text, override)
        for part in reversed(key.split(".")):
            nested = {part: nested}
        layer = merge(layer, normalised(nested, Path.cwd()), renaming_resets=False)
    return layer


def merge(base: Layer, top: Layer, *, renaming_resets: bool = True) -> Layer:
    """`top` over `base`. A section that gets another name does not keep the old one's settings."""
    merged = dict(base)
    for key, new in top.items():
        old = base.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            renamed = "name" in old and new.get("name", old["name"]) != old["name"]
            if not (renamed and renaming_resets):
                new = merge(old, new, renaming_resets=renaming_resets)
        merged[key] = new
    return merged


def from_dict(layer: Layer) -> Config:
    config: Config = checked(Config, _map_open(layer, _gathered))
    return config


def to_dict(config: Config) -> Layer:
    """Every key with its value. `from_dict` reverses it."""
    layer = json.loads(json.dumps(dataclasses.asdict(config)))  # tuples become lists
    return _map_open(layer, lambda section, _: _spread(section))


def storable(config: Config, *, by_variable: bool = True) -> Layer:
    """`to_dict` without its secrets."""
    layer = to_dict(config)
    named_by_users = {key: layer[key] for key in layer if key not in ("monitor", "gate")}
    return layer | dict(masked(named_by_users, by_variable=by_variable))


def shareable(config: Config) -> Layer:
    """`storable` without the sections that hold addresses and requests."""
    return {key: x for key, x in storable(config).items() if key not in ("mlflow", "endpoint")}


def with_secrets(section: Layer, where: str) -> Layer:
    """A section as its user must get it: with variables read, and with no secret missing."""
    for key, value in flatten(section, f"{where}.").items():
        if HIDDEN in str(value):
            raise UserError(f"{key} holds a secret, which a run does not store. Give it again.")
    try:
        return dict(expanded(section))
    except KeyError as error:
        raise UserError(f"{where} needs the variable ${error.args[0]}, which is not set") from None


def flatten(layer: Layer, start: str = "") -> Layer:
    """The same values under dotted keys."""
    flat: Layer = {}
    for key, value in layer.items():
        name = start + key
        flat |= flatten(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def _read(source: str | Path | Mapping[str, Any]) -> Layer:
    """The source over the preset that it `extends`, if any."""
    if isinstance(source, Mapping):
        layer = normalised(source, Path.cwd())
    else:
        path = PRESETS.get(str(source), Path(source))
        if path.suffix.lower() not in (".yaml", ".yml") and not path.is_file():
            raise UserError(
                f"{str(source)!r} is neither a preset nor a file. {suggestion(source, PRESETS)}"
            )
        is_stored = path.name == "config.yaml" and path.with_name("run.json").is_file()
        layer = normalised(read_stored(path.parent) if is_stored else read_yaml(path), path.parent)
    if (base := layer.pop("extends", None)) is None:
        return layer
    if not isinstance(base, str) or base not in PRESETS:
        raise UserError(f"extends: unknown preset {base!r}. {suggestion(base, PRESETS)}")
    return merge(_read(base), layer)


def normalised(layer: Mapping[str, Any], folder: Path, start: str = "") -> Layer:
    """Writes out shorthands, and makes paths absolute so that a run opens from anywhere."""
    result: Layer = {}
    for key, value in layer.items():
        if "." in str(key) and not start.startswith("env."):  # `rl.tasks: 8`, as in an override
            key, rest = key.split(".", 1)
            value = {rest: value}
        dotted = f"{start}{key}"
        if dotted in _SHORTHANDS and not isinstance(value, Mapping | None):
            value = {_SHORTHANDS[dotted]: value}
        if isinstance(value, Mapping):
            value = normalised(value, folder, f"{dotted}.")
        else:
            value = located(dotted, value, folder)
        result = merge(result, {key: value}, renaming_resets=False)
    return result


def _map_open(layer: Layer, change: Callable[[Layer, str], Layer], start: str = "") -> Layer:
    """The layer with `change(section, its key)` in place of each open section."""
    layer = dict(layer)
    for key, value in layer.items():
        if isinstance(value, dict):
            dotted = f"{start}{key}"
            inner = functools.partial(_map_open, change=change, start=f"{dotted}.")
            layer[key] = change(value, dotted) if dotted in _OPEN else inner(value)
    return layer


def _gathered(section: Layer, key: str) -> Layer:
    own = {field.name for field in dataclasses.fields(_OPEN[key])} - {"options"}
    options = {name: value for name, value in section.items() if name not in own}
    return {name: section[name] for name in own & section.keys()} | {"options": options}


def _spread(section: Layer) -> Layer:
    own = {name: value for name, value in section.items() if name != "options"}
    return {**own, **section["options"]}
