"""Users' own code, named as `FILE.py:NAME`."""

import atexit
import functools
import hashlib
import importlib.util
import inspect
import multiprocessing.util
import pkgutil
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from turnax.experiments.core.errors import USER_CODE_ERRORS, UserError, describe, suggestion


def is_plugin(name: str) -> bool:
    return ".py:" in name or name.endswith(".py")


def load_plugin(spec: str) -> Callable[..., Any]:
    """Runs the file, once, and returns the function or class of that name."""
    if not callable(found := load_object(spec, "function or class", callable)):
        raise UserError(f"{spec} is not a function")
    return found  # type: ignore[no-any-return]


def load_function(spec: str) -> Callable[..., Any]:
    """`FILE.py:NAME`, or `MODULE:NAME` of an installed package."""
    if is_plugin(spec):
        return load_plugin(spec)
    if ":" not in spec:
        raise UserError(f"name a function as FILE.py:NAME or MODULE:NAME, and not as {spec!r}")
    try:
        found = pkgutil.resolve_name(spec)
    except USER_CODE_ERRORS as error:
        raise UserError(f"cannot import {spec}: {describe(error)}") from error
    if not callable(found):
        raise UserError(f"{spec} is not a function")
    return found  # type: ignore[no-any-return]


def load_object(spec: str, what: str, fits: Callable[[Any], bool]) -> Any:
    """`NAME.KEY` stands for an entry of the dictionary `NAME`."""
    file, found, name = spec.rpartition(".py:")
    if not found:
        raise UserError(f"name a {what} in {spec}, as in {spec}:NAME")
    path = Path(file + ".py").resolve()
    if not path.is_file():
        raise UserError(f"there is no file {path}")
    names = vars(_module(path, path.stat().st_mtime_ns))
    table, _, key = name.rpartition(".")
    if isinstance(names.get(table), Mapping) and key in names[table]:
        return names[table][key]
    offered = {key: value for key, value in names.items() if fits(value)}
    if name not in offered:
        public = [key for key in offered if not key.startswith("_")]
        raise UserError(f"{path} has no {what} {name!r}. {suggestion(name, public)}")
    return offered[name]


def forget_plugins() -> None:
    """Each file then runs again when it is next named, with none of its globals left over."""
    _module.cache_clear()


def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The named parameters of a function or a class."""
    every = inspect.signature(function).parameters.values()
    return {p.name: p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


@functools.cache
def _module(path: Path, modified: int) -> ModuleType:
    """Runs the file under a name of its own, which no other file or installed module has."""
    version = bytes(path) + str(modified).encode()
    name = f"turnax_plugin_{hashlib.sha256(version).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that the file can import its neighbours
    try:
        source = path.read_bytes()
        _offer_to_workers(name, path, source)
        # Not from a .pyc, which misses an edit of the same length within the same second.
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except USER_CODE_ERRORS as error:
        raise UserError(f"running {path} failed: {describe(error)}") from error
    return module


def _offer_to_workers(name: str, path: Path, source: bytes) -> None:
    """Makes the name importable in spawned processes, which unpickle the file's functions by it.

    They inherit `sys.path`. The stub there holds the source, so a later edit does not reach them.
    """
    folder = _stub_folder()
    stub = f"__file__ = {str(path)!a}\nexec(compile({source!a}, __file__, 'exec'))\n"
    (folder / f"{name}.py").write_text(stub, encoding="ascii")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    if path.stem in sys.stdlib_module_names:
        _start_workers_with_safe_path()


@functools.cache
def _stub_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="turnax-plugins-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@functools.cache
def _start_workers_with_safe_path() -> None:
    """Keeps a plug-in such as `math.py` from replacing that module while a worker starts.

    Workers start as `python -c`, which looks in the current folder first unless it is given -P.
    multiprocessing has no public way to pass a flag.
    """
    util: Any = multiprocessing.util
    flags = util._args_from_interpreter_flags
    util._args_from_interpreter_flags = lambda: [*flags(), "-P"]
