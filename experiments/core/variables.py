"""References to environment variables in a config: `${NAME}`, and `$${NAME}` for that text."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Set
from typing import Any

from turnax.experiments.core.errors import UserError

REFERENCE = re.compile(r"(?P<escape>\$)?\$\{(?P<name>[A-Za-z_]\w*)(?P<as_text>:text)?\}", re.ASCII)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_WORDS = {"true": True, "false": False, "null": None}


def names_in(text: str) -> list[str]:
    """Returns the names of the variables that a text refers to."""
    return [match["name"] for match in REFERENCE.finditer(text) if not match["escape"]]


def is_one_reference(text: str) -> bool:
    return bool(REFERENCE.fullmatch(text) and names_in(text))


def expanded(text: str, key: str, keep: Callable[[str], bool] = lambda name: False) -> str:
    """Returns the text of the config key `key` with its variables read, but for those to `keep`."""

    def value_of(match: re.Match[str]) -> str:
        name = match["name"]
        if match["escape"]:
            return match[0].removeprefix("$")
        if keep(name):
            return match[0]
        if name not in os.environ:
            raise UserError(
                f"{key} needs the variable ${name}, which is not set. "
                f"If you mean the text {match[0]}, write ${match[0]}."
            )
        return os.environ[name]

    return REFERENCE.sub(value_of, text)


def expanded_if_set(text: str) -> str:
    return expanded(text, "", keep=lambda name: name not in os.environ)


def value_of(text: str, key: str, types: Set[type] = frozenset()) -> Any:
    """Like `expanded`, but a lone reference may also give a number, a boolean or None.

    `types` are those that the key is declared to take. Unless they rule out text, a value is
    converted only if it would be written back the same, so `3.10` stays text.
    """
    value, reference = expanded(text, key), REFERENCE.fullmatch(text)
    if not reference or reference["escape"] or reference["as_text"]:
        return value
    scalar = _scalar(value)
    if types and str not in types:
        return scalar
    fits = not types or type(scalar) in types or (type(scalar) is int and float in types)
    return scalar if fits and json.dumps(scalar) == value else value


def _scalar(text: str) -> Any:
    """Returns the number, the boolean or the None that a text spells, or else the text."""
    word = text.strip().lower()
    if not _NUMBER.fullmatch(word):
        return _WORDS.get(word, text)
    with contextlib.suppress(ValueError):
        return int(word)
    return float(word)


def escaped(text: str) -> str:
    """Returns what to write in a config to get exactly this text."""
    return REFERENCE.sub(lambda match: f"${match[0]}", text)
