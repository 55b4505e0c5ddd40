"""Users' own code, named as `FILE.py:NAME`."""

import functools
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from turnax.experiments.core.errors import USER_CODE_ERRORS, UserError, describe, suggestion


def is_plugin(name: str) -> bool:
    return ".py:" in name or name.endswith(".py")


def load_plugin(spec: str) -> Callable[..., Any]:
    """Runs the file, once, and returns the function or class of that name."""
    file, found, name = spec.rpartition(".py:")
    if not found:
        raise UserError(f"name a function or a class in {spec}, as in {spec}:NAME")
    path = Path(file + ".py").resolve()
    if not path.is_file():
        raise UserError(f"there is no file {path}")
    offered = {
        key: value
        for key, value in vars(_module(path, path.stat().st_mtime_ns)).items()
        if callable(value)
    }
    if name not in offered:
        public = [key for key in offered if not key.startswith("_")]
        raise UserError(f"{path} has no function or class {name!r}. {suggestion(name, public)}")
    function: Callable[..., Any] = offered[name]
    return function


def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The named parameters of a function or a class."""
    every = inspect.signature(function).parameters.values()
    return {p.name: p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


@functools.cache
def _module(path: Path, modified: int) -> ModuleType:
    name = f"turnax_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that the file can import its neighbours
    try:
        # Not from a .pyc, which misses an edit of the same length within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except USER_CODE_ERRORS as error:
        raise UserError(f"running {path} failed: {describe(error)}") from error
    return module
