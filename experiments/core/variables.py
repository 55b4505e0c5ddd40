"""References to environment variables in a config: `${NAME}`, and `$${NAME}` for that text."""

import json
import os
import re
from collections.abc import Callable
from typing import Any

from turnax.experiments.core.errors import UserError

REFERENCE = re.compile(r"(?P<escape>\$)?\$\{(?P<name>[A-Za-z_]\w*)\}", re.ASCII)
_SCALAR = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?|true|false|null", re.ASCII)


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


def value_of(text: str, key: str) -> Any:
    """Like `expanded`, but a lone reference may also give a number, a boolean or None."""
    value = expanded(text, key)
    return json.loads(value) if is_one_reference(text) and _SCALAR.fullmatch(value) else value


def escaped(text: str) -> str:
    """Returns what to write in a config to get exactly this text."""
    return REFERENCE.sub(lambda match: f"${match[0]}", text)
