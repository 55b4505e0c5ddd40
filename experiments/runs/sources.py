"""The user's files that a run's results depend on: its code, and its tasks and data."""

import ast
import contextlib
import functools
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from turnax.experiments.config.env_lists import as_env_key
from turnax.experiments.config.loading import flatten, to_dict
from turnax.experiments.config.paths import COMMAND_KEY, TOOLS_KEY, paths_in
from turnax.experiments.config.schema import Config
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.files import sha256
from turnax.experiments.core.integrations import find_feature

_CODE = ".py", ".sh", ".js", ".mjs", ".ts"


class Source(NamedTuple):
    path: Path
    sha256: str

    @property
    def is_code(self) -> bool:
        return self.path.suffix in _CODE


# By config key and then path, as in `env.name/helpers.py`, so a renamed project keeps its names.
Sources = dict[str, Source]


def find_sources(config: Config) -> Sources:
    sources = {}
    for key, value in flatten(to_dict(config)).items():
        for root, path in _files(as_env_key(key), value):
            with contextlib.suppress(OSError):  # whoever reads the file will say what is wrong
                status = path.stat()
                digest = _sha256(path, status.st_ctime_ns, status.st_size)
                sources[f"{key}/{path.relative_to(root).as_posix()}"] = Source(path, digest)
    return sources


def hashes(sources: Sources) -> dict[str, str]:
    return {name: source.sha256 for name, source in sources.items()}


def changed(stored: Mapping[str, str], sources: Sources) -> list[str]:
    """The names of the files that are not what they were."""
    return [name for name, own in sources.items() if stored.get(name, own.sha256) != own.sha256]


def check_unchanged(stored: Mapping[str, str], sources: Sources, since: str) -> None:
    if names := changed(stored, sources):
        files = ", ".join(dict.fromkeys(str(sources[name].path) for name in names))
        raise UserError(
            f"code or data has changed since {since}: {files}. Old and new results would be mixed. "
            "Choose another --out, or give --accept-changes if the change does not matter."
        )


def _files(key: str, value: object) -> Iterator[tuple[Path, Path]]:
    """Each with the folder that its name is relative to."""
    if key.startswith("checklist."):
        return
    for path in paths_in(key, value):
        if key == "env.name" and path.is_dir():
            names: Sequence[str] = find_feature("files of an env folder")
            yield from ((path, path / name) for name in names)
        elif path.suffix == ".py":
            yield from _with_imports(path.parent, path)
        elif key not in (COMMAND_KEY, TOOLS_KEY) or path.suffix in _CODE:  # a command has outputs
            yield path.parent, path
    if key == "env.name" and ":" in str(value) and ".py:" not in str(value):  # MODULE:ID
        for root, path in _modules(str(value).partition(":")[0], _user_roots()):
            yield from _with_imports(root, path)


def _with_imports(root: Path, start: Path) -> list[tuple[Path, Path]]:
    """A file, and the user's own modules that it imports, directly or not."""
    found, roots = [(root, start)], [root, *_user_roots()]
    for own_root, path in found:  # grows as it is read
        for name in _imported(path, path.relative_to(own_root).parts[:-1]):
            found += [pair for pair in _modules(name, roots) if pair not in found]
    return found


def _imported(path: Path, package: tuple[str, ...]) -> Iterator[str]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # running it will say so
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                above = package[: len(package) + 1 - node.level] if node.level else ()
                module = [*above, *filter(None, [node.module])]
                yield from (".".join([*module, alias.name]) for alias in node.names)


def _modules(name: str, roots: list[Path]) -> list[tuple[Path, Path]]:
    """The files that importing `name` runs, from the first root that has any."""
    parts = name.split(".")
    for root in roots if parts[0] != "turnax" else ():
        stems = [root.joinpath(*parts[: i + 1]) for i in range(len(parts))]
        files = [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py"))]
        if found := [(root, file) for file in files if file.is_file()]:
            return found
    return []


def _user_roots() -> list[Path]:
    """Where Python looks for modules, less its own library and what pip has installed."""
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    places = (Path(entry).absolute() for entry in sys.path)
    return [place for place in places if not any(map(place.is_relative_to, installed))]


@functools.lru_cache(1024)  # a sweep's points share their files
def _sha256(path: Path, *version: int) -> str:
    return sha256(path)
