"""Checks an `algo` section against the parts that it names, and fills in their defaults."""

from typing import Annotated, Any

from pydantic import Field, StrictBool, StrictInt

from turnax.algos.algorithms import ALGORITHMS, PARTS, Part
from turnax.experiments.config import schema
from turnax.experiments.config.validation import checked
from turnax.experiments.core.errors import UserError, suggestion
from turnax.experiments.core.plugins import is_plugin, load_plugin, parameters

_ONLINE_KEYS = "signal", "resample"
_SUPPLIED = "valid", "mask"  # by the trainer
# What a keyword may be: by its name, or else by the type of its default.
_TYPES: dict[type, Any] = {bool: StrictBool, int: StrictInt, float: schema.Number, str: str}
_RANGES: dict[str, Any] = {
    "eps": schema.NonNegative,
    "k": schema.Size,
    "gamma": schema.Share,
    "eps_low": schema.Share,
    "eps_high": schema.NonNegative,
    "dual_clip": Annotated[schema.Number, Field(gt=1)] | None,
    "weight_min": schema.Share | None,
    "weight_max": Annotated[schema.Number, Field(ge=1)] | None,
    "norm_length": schema.Positive | None,  # None is the most tokens that an episode may sample
    "beta": schema.Positive,
    "label_smoothing": Annotated[schema.Number, Field(ge=0, lt=0.5)],
}


def find_part(stage: str, kind: str, name: object) -> Part:
    known: dict[str, Part] = PARTS[stage][kind]
    if isinstance(name, str) and is_plugin(name):
        return load_plugin(name)
    if not isinstance(name, str) or name not in known:
        raise UserError(f"unknown {kind} {name!r} for the {stage} stage. {suggestion(name, known)}")
    return known[name]


def part_options(part: Part) -> dict[str, Any]:
    """The part's config keys and their defaults, with `...` for a key that has none."""
    return {
        name: ... if p.default is p.empty else p.default
        for name, p in parameters(part).items()
        if name not in _SUPPLIED
        and (
            p.kind == p.KEYWORD_ONLY
            if p.default is p.empty
            else isinstance(p.default, str | int | float | None)
        )
    }


def complete_algorithm(given: dict[str, Any], where: str) -> dict[str, Any]:
    """An `algo` section with its parts and all their keywords written out."""
    name = given.get("name", "grpo" if where == "algo" else "dpo")
    if not isinstance(name, str) or name not in ALGORITHMS:
        raise UserError(f"unknown algorithm {name!r}. {suggestion(name, ALGORITHMS)}")
    named = ALGORITHMS[name]
    stage = "rl" if "advantage" in named else "preference" if "loss" in named else name
    merged = named | given | {"name": name}
    own = ["name", *PARTS[stage], *(_ONLINE_KEYS if stage == "rl" else ())]
    section = {key: merged[key] for key in own if key in merged}
    for kind in PARTS[stage]:
        part = merged[kind]
        for key, default in part_options(find_part(stage, kind, part)).items():
            if key in section or key in schema.AlgoConfig.__dataclass_fields__:
                raise UserError(f"{where}.{key} is already taken: rename that keyword of your part")
            if not is_plugin(part):
                value = merged.get(key, None if default is ... else default)
                allowed = _RANGES.get(key, _TYPES.get(type(default), Any))
                section[key] = checked(allowed, value, f"{where}.{key}")
            elif (value := given.get(key, default)) is not ...:
                section[key] = value
            else:
                raise UserError(f"the {kind} {part} needs {where}.{key}")
    if unknown := sorted(given.keys() - section.keys()):
        hint = suggestion(unknown[0], {*own, *section})
        raise UserError(f"{where}.{unknown[0]} is not a setting of {name}. {hint}")
    return section
