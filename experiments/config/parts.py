"""A part of an algorithm: which inputs and which options its function's parameters ask for."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from turnax.algos.algorithms import INPUTS, PARTS
from turnax.experiments.core.errors import UserError, suggestion
from turnax.experiments.core.plugins import is_plugin, load_plugin, parameters

# A function that takes exactly this many arguments in order gets the first inputs on offer, under
# any names.
_IN_ORDER = {"rl": {"advantage": 1, "loss": 3, "reduction": 2}, "preference": {"loss": 4}}


@dataclasses.dataclass(frozen=True)
class Part:
    kind: str
    name: str
    function: Callable[..., Any]
    inputs: tuple[tuple[str, str], ...]  # each parameter that takes an input, and that input

    def __str__(self) -> str:
        return f"the {self.kind} {self.name}"

    @property
    def is_plugin(self) -> bool:
        return is_plugin(self.name)

    def takes(self, *inputs: str) -> bool:
        return any(name in inputs for _, name in self.inputs)

    def options(self) -> dict[str, Any]:
        """Its config keys and their defaults, with `...` for a key that has none."""
        return {
            name: ... if p.default is p.empty else p.default
            for name, p in parameters(self.function).items()
            if name not in dict(self.inputs)
            and (p.default is p.empty or isinstance(p.default, str | int | float | None))
        }

    def call(self, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
        signature = inspect.signature(self.function)
        bound = signature.bind_partial(**options)
        for parameter, name in self.inputs:
            if signature.parameters[parameter].kind == Parameter.VAR_POSITIONAL:
                bound.arguments[parameter] = (*bound.arguments.get(parameter, ()), inputs[name])
            else:
                bound.arguments[parameter] = inputs[name]
        return self.function(*bound.args, **bound.kwargs)


def find_part(stage: str, kind: str, name: object) -> Part:
    known = PARTS[stage][kind]
    if not (isinstance(name, str) and (name in known or is_plugin(name))):
        hint = suggestion(name, known) if known else "Name it as FILE.py:NAME."
        raise UserError(f"unknown {kind} {name!r} for the {stage} stage. {hint}")
    function = load_plugin(name) if is_plugin(name) else known[name]
    offered, every = INPUTS[stage][kind], inspect.signature(function).parameters.values()
    # A number as its default makes a parameter an option, even if an input has the same name.
    is_option = {p.name for p in every if isinstance(p.default, str | int | float)} - {"state"}
    inputs = [(p.name, p.name) for p in every if p.name in offered and p.name not in is_option]
    required = [p for p in every if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    in_order = offered[: _IN_ORDER[stage].get(kind, 0)]
    positional = [p for p in required if p.name in in_order or p.name not in ("valid", "mask")]
    if rest := [p for p in every if p.kind == p.VAR_POSITIONAL]:
        positional += rest * (len(in_order) - len(positional))
        inputs = [(p, name) for p, name in inputs if name not in in_order[len(required) :]]
    for i, parameter in enumerate(positional):
        if parameter.name in offered:
            continue
        meant = [name for name in offered if parameter.name[2:] and name.startswith(parameter.name)]
        nearest = meant[:1] or difflib.get_close_matches(parameter.name, offered, n=1)
        is_free = len(positional) == len(in_order) and in_order[i] not in dict(inputs).values()
        is_typo = difflib.get_close_matches(parameter.name, offered[len(in_order) :], cutoff=0.85)
        if is_typo or not is_free or (meant and in_order[i] not in meant):
            raise UserError(
                f"the {kind} {name} takes {parameter.name!r}, which is not on offer. "
                + "".join(f"Did you mean {x!r}? " for x in nearest)
                + f"It may name {', '.join(offered)}. An option needs a default, or a * before it."
            )
        inputs.append((parameter.name, in_order[i]))
    return Part(kind, name, function, tuple(inputs))
