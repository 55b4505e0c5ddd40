"""The keys of a config that name files, and where those files are looked for."""

import contextlib
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from turnax.experiments.config.env_lists import as_env_key
from turnax.experiments.config.schema import STAGE_NAMES, TINY
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.integrations import is_listed
from turnax.experiments.core.plugins import is_plugin
from turnax.experiments.core.variables import expanded_if_set

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("presets/*.yaml"))}

COMMAND_KEY, TOOLS_KEY = "harness.command", "env.tools"
MCP = "mcp:"  # begins the command or the URL of a server in `env.tools`
# Keys that may name a user's code, and keys that may name a file or a folder.
CODE_KEYS = {"env.name", "algo.advantage", "algo.loss", "algo.reduction", "preference.algo.loss"}
CODE_KEYS |= {
    "algo.name",
    "algo.selector",
    "preference.algo.name",
    "harness.function",
    "evolution.proposer",
    "env.reward",
    "env.success",
    TOOLS_KEY,
}
CODE_KEYS |= {f"{stage}.{key}" for stage in STAGE_NAMES for key in ("optimizer.name", "schedule")}
PATH_KEYS = {
    "extends",
    "env.name",
    "env.eval_tasks",
    "env.bfcl_folder",
    "harness.tasks",
    "harness.eval_tasks",
    "policy.name",
    "sft.teacher",
    "sft.data",
    "sft.general_data",
    "preference.data",
    "judge.data",
    "rl.judge.name",
    "rl.teacher",
    "checklist.general_data",
}


def map_paths(
    key: str,
    value: Any,
    change: Callable[[str], str],
    change_word: Callable[[str], str] | None = None,
) -> Any:
    """Returns the key's value, with `change` applied to whatever in it may be a path.

    The words of a command get `change_word`, if there is one.
    """
    key, change_word = as_env_key(key), change_word or change
    if key in CODE_KEYS and isinstance(value, list):
        return [map_paths(key, item, change, change_word) for item in value]
    if key == TOOLS_KEY and isinstance(value, str) and value.startswith(MCP):
        return MCP + shlex.join(map(change_word, split_command(value.removeprefix(MCP), key)))
    if key in CODE_KEYS and isinstance(value, str) and is_plugin(value):
        file, extension, name = value.rpartition(".py")
        return change(file + extension) + name
    if key == COMMAND_KEY and isinstance(value, str | list):
        return [change_word(word) for word in split_command(value)]
    if key in PATH_KEYS and isinstance(value, str | Path) and not _is_name(key, value):
        return change(os.fspath(value))
    return value


def _is_name(key: str, value: str | Path) -> bool:
    """Tells whether a value means the same whatever files there are."""
    if isinstance(value, Path):
        return False
    if key == "env.name" and is_listed(value):
        return True
    if key == "extends" and value in PRESETS:
        return True
    if key in ("policy.name", "sft.teacher") and value == TINY:
        return True
    return value == ""


def paths_in(key: str, value: Any) -> list[Path]:
    """The absolute ones."""
    found: list[Path] = []

    def note(name: str) -> str:
        found.append(
            Path(expanded_if_set(name) if as_env_key(key) in (COMMAND_KEY, TOOLS_KEY) else name)
        )
        return name

    map_paths(key, value, note)
    return [path for path in found if path.is_absolute()]


def located(key: str, value: Any, folder: Path) -> Any:
    """With absolute paths. It looks beside the config file, and then in the working directory."""

    def path(name: str) -> str:
        with contextlib.suppress(RuntimeError, OSError):  # an unknown ~user, or too long a name
            for place in (start / Path(name).expanduser() for start in (folder, Path.cwd())):
                if place.exists():
                    return str(place.resolve())
        return name

    def word(name: str) -> str:
        # Not resolved: a virtual environment's python is a link, and must stay one.
        files = (os.path.abspath(start / name) for start in (folder, Path.cwd()))  # noqa: PTH100
        return next((f for f in files if {".", "/"} & set(name) and os.path.isfile(f)), name)  # noqa: PTH113

    return map_paths(key, value, path, word)


def relocated(name: str, run: Path) -> str:
    """Where a path that a run has stored is now, if a folder that holds both has been renamed.

    That is the longest end of the path that can be found in a folder above the run.
    """
    path = Path(name)
    if not path.is_absolute() or os.path.exists(path):  # noqa: PTH110 (Path's raises if too long)
        return name
    ends = (Path(*path.parts[i:]) for i in range(2, len(path.parts)))
    places = (above / end for end in ends for above in run.resolve().parents)
    return str(next(filter(os.path.exists, places), name))


def split_command(command: str | list[Any], key: str = COMMAND_KEY) -> list[str]:
    """No shell reads it."""
    try:
        return shlex.split(command) if isinstance(command, str) else list(map(str, command))
    except ValueError as error:
        raise UserError(f"{key} cannot be split into words: {error}") from None
