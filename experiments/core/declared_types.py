"""Which of text, numbers and flags a function or a class declares that a parameter takes."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin, is_typeddict

from turnax.experiments.core.plugins import parameters

_SCALARS = str, bool, int, float


def declared_types(owner: Callable[..., Any], path: Sequence[str]) -> set[type]:
    """Returns the scalar types of the parameter `path[0]`, or of what the rest names inside it.

    The default's type stands in for a missing annotation. The set is empty if nothing is declared.
    """
    try:
        parameter = parameters(owner)[path[0]]
    except (KeyError, ValueError):  # a compiled class may have no signature
        return set()
    if parameter.annotation is not parameter.empty:
        return _types_in(parameter.annotation, path[1:])
    default = parameter.default
    return _types_of(default if isinstance(default, list | tuple) else [default])


def _types_of(values: Sequence[Any]) -> set[type]:
    return {type(value) for value in values if type(value) in _SCALARS}


def _types_in(annotation: Any, path: Sequence[str]) -> set[type]:
    if isinstance(annotation, str):  # as under `from __future__ import annotations`
        words = re.findall(r"\w+", re.sub(r"(?i)(dict|mapping)\[\w+", "", annotation))
        return {kind for kind in _SCALARS if kind.__name__ in words}
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return _types_of(inner)
    if origin is Annotated:
        return _types_in(inner[0], path)
    if inner and isinstance(origin, type) and issubclass(origin, Mapping):
        return _types_in(inner[-1], path[1:])
    if inner:
        return {kind for member in inner for kind in _types_in(member, path)}
    if not isinstance(annotation, type):
        return set()
    if path and dataclasses.is_dataclass(annotation):
        return declared_types(annotation, path)
    if path and is_typeddict(annotation):
        return _types_in(annotation.__annotations__.get(path[0]), path[1:])
    if issubclass(annotation, os.PathLike):
        return {str}
    return {annotation} if annotation in _SCALARS else set()
