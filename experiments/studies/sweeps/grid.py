"""A sweep file, which is a config with `arms`, `grid` and `seeds`, as a list of points."""

import collections
import itertools
import json
import math
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from turnax.experiments.config import loading
from turnax.experiments.config.schema import Config
from turnax.experiments.config.yaml_files import read_yaml
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.redaction import secrets_in

MOST_POINTS = 10_000
_LONGEST_NAME = 120


class Point(NamedTuple):
    name: str  # of its run's folder
    config: Config
    arm: str | None = None


def read_sweep(
    source: str | Path | Mapping[str, Any], overrides: Iterable[str] = ()
) -> list[Point]:
    """Every point, each seed's together, so that a sweep that is cut short has whole seeds."""
    is_file = not isinstance(source, Mapping)
    given = dict(source) if isinstance(source, Mapping) else read_yaml(Path(source))
    folder = Path(str(source)).parent if is_file else Path.cwd()
    arms, axes = _arms(given.pop("arms", None)), _axes(given.pop("grid", None))
    overrides = list(overrides)
    if own := [x for x in overrides if re.match(r"(seeds|grid|arms)[.=]", x)]:
        raise UserError(f"{own[0].partition('=')[0]} goes in the sweep file, and is no override")
    if (seeds := given.pop("seeds", None)) is not None:
        if "seed" in axes:
            raise UserError("give seeds, or seed in the grid, and not both")
        axes["seed"] = _seeds(seeds)
    if not axes and None in arms:
        raise UserError("there is nothing to sweep: add a grid, arms or seeds")
    if (size := len(arms) * math.prod(map(len, axes.values()))) > MOST_POINTS:
        raise UserError(f"the sweep has {size:,} points, and the limit is {MOST_POINTS:,}")

    base, changes = loading.normalised(given, folder), loading.parse_overrides(overrides)
    arm_layers = {name: loading.normalised(own, folder) for name, own in arms.items()}
    swept = [loading.flatten(loading.normalised({key: axes[key][0]}, folder)) for key in axes]
    varied = {
        key for layer in [*swept, *map(loading.flatten, arm_layers.values())] for key in layer
    }
    if fixed := sorted(varied & loading.flatten(changes).keys()):
        raise UserError(f"{fixed[0]} is swept, so an override would make its points the same")
    for name, layer in arm_layers.items():
        if twice := sorted(loading.flatten(layer).keys() & {key for own in swept for key in own}):
            raise UserError(f"{twice[0]} is set by the grid, and by the arm {name}")

    points, problems, seeds = [], {}, axes.pop("seed", [None])
    for seed, arm, *values in itertools.product(seeds, arms, *axes.values()):
        chosen = dict(zip(axes, values, strict=True)) | ({} if seed is None else {"seed": seed})
        # A secret is in no name and no stored config, so the label tells its values apart.
        hidden = {key: x for key, x in chosen.items() if secrets_in({key: x})}
        numbers = [f"{key} {axes[key].index(x) + 1}" for key, x in hidden.items()]
        label = ", ".join(filter(None, [arm, *numbers])) if hidden else arm
        name, layer = _name(label, {k: x for k, x in chosen.items() if k not in hidden}), base
        # No layer resets another, or some points would lose a setting that the rest keep.
        for top in (arm_layers[arm], loading.normalised(chosen, folder), changes):
            layer = loading.merge(layer, top, renaming_resets=False)
        try:
            points.append(Point(name, loading.load_config(layer), label))
        except UserError as error:
            problems[name] = str(error)
    refuse(problems)
    names = collections.Counter(point.name.casefold() for point in points)
    if twice := [name for name, count in names.items() if count > 1]:
        raise UserError(f"the point {twice[0]} comes twice")
    return points


def refuse(problems: Mapping[str, str]) -> None:
    """Raises if there are any, with each distinct problem once."""
    by_message: dict[str, list[str]] = {}
    for name, message in problems.items():
        by_message.setdefault(message, []).append(name)
    lines = [
        f"{names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {message}"
        for message, names in itertools.islice(by_message.items(), 5)
    ]
    if lines:
        raise UserError("nothing was started, because some points are wrong.\n" + "\n".join(lines))


def _arms(given: Any) -> dict[str | None, loading.Layer]:
    if given is None:
        return {None: {}}
    arms = given.values() if isinstance(given, dict) else ()
    if not (arms and all(isinstance(arm, dict | None) for arm in arms)):
        raise UserError("arms must give each name its keys, as in `arms: {slow: {steps: 10}}`")
    return {str(name): own or {} for name, own in given.items()}


def _axes(given: Any) -> dict[str, list[Any]]:
    if not isinstance(given, dict | None):
        raise UserError("grid must give each key a list, as in `grid: {algo: [grpo, rloo]}`")
    axes = loading.flatten(given or {})
    for key, values in axes.items():
        if not (values and isinstance(values, list)):
            raise UserError(f"grid.{key} must be a list with at least one value, not {values!r}")
    return axes


def _seeds(given: Any) -> list[Any]:
    if given and isinstance(given, list):
        return given
    if type(given) is not int or not 0 < given <= MOST_POINTS:
        raise UserError(f"seeds must be a list, or how many there are, not {given!r}")
    return list(range(given))


def _name(arm: str | None, chosen: Mapping[str, Any]) -> str:
    """It depends on this point alone, so that a sweep can grow and keep its runs."""
    parts = [f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in chosen.items()]
    whole = ",".join(parts if arm is None else [arm, *parts])
    safe = re.sub(r"[^\w.,=+-]+|^[.-]|\.$", "_", whole, flags=re.ASCII)[:_LONGEST_NAME]
    return safe if safe == whole != "" else f"{safe}-{zlib.crc32(whole.encode()):08x}"
