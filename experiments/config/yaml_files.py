"""YAML 1.2, in which `1e-5` is a number and `off` is a word."""

import functools
import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from turnax.experiments.core.errors import UserError
from turnax.experiments.core.files import open_text
from turnax.experiments.core.variables import REFERENCE

MAX_CHARACTERS = 100_000
MAX_VALUES = 20_000  # once aliases are expanded
MAX_DEPTH = 16
_STAND_INS = "\ufdd0\ufdd1"  # noncharacters, which Unicode keeps for a program's own use
_TO_STAND_INS = str.maketrans("{}", _STAND_INS)
_FROM_STAND_INS = str.maketrans(_STAND_INS, "{}")


def read_yaml(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        value = parse_yaml(file.read(MAX_CHARACTERS + 1), str(path))
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold keys and values, such as 'env: game'")
    return value


def parse_yaml(text: str, where: str) -> Any:
    """Plain data: dictionaries with string keys, lists, strings, numbers, booleans and None."""
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{where} is longer than {MAX_CHARACTERS:,} characters")
    try:
        value = _load(text)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem).partition(" with value ")[0]  # which is not yet read in full
        hint = ". It holds a non-breaking space, which is no space to YAML" * ("\xa0" in text)
        raise UserError(f"{where}{line}: {problem}{hint}") from None
    except RecursionError:
        raise UserError(f"{where} is nested more than {MAX_DEPTH} levels deep") from None
    except (YAMLError, ValueError, TypeError, KeyError) as error:
        raise UserError(f"{where} is not valid YAML: {str(error).splitlines()[0]}") from None
    _check_plain(value, where)
    return _with_braces(value)  # a copy, too


def dump_yaml(value: dict[str, Any]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.dump(value, text)
    return text.getvalue()


@functools.lru_cache(256)  # a sweep reads the same presets for each point, and the parser is slow
def _load(text: str) -> Any:
    # YAML would take the braces in `[${A}, ${B}]` for a mapping's, so it gets stand-ins.
    hidden = REFERENCE.sub(lambda match: match[0].translate(_TO_STAND_INS), text)
    return YAML(typ="safe", pure=True).load(hidden)


def _with_braces(value: Any) -> Any:
    if isinstance(value, dict):
        return {_with_braces(key): _with_braces(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_braces, value))
    return value.translate(_FROM_STAND_INS) if isinstance(value, str) else value


def _check_plain(root: Any, where: str) -> None:
    queue = [(root, 0)]
    for value, depth in queue:  # grows as it is read
        if len(queue) > MAX_VALUES:
            raise UserError(f"{where} holds more than {MAX_VALUES:,} values")
        if depth > MAX_DEPTH:
            raise UserError(f"{where} is nested more than {MAX_DEPTH} levels deep")
        if isinstance(value, dict):
            if bad := [key for key in value if not isinstance(key, str)]:
                raise UserError(f"{where}: the key {bad[0]!r} is not text")
            queue += [(item, depth + 1) for item in value.values()]
        elif isinstance(value, list):
            queue += [(item, depth + 1) for item in value]
        elif not isinstance(value, str | int | float | None):
            raise UserError(f"{where}: put {value} in quotes to make it text")
