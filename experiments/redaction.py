"""Keeps keys and passwords out of whatever is stored, shown or sent to a tracker."""

import json
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

HIDDEN = "<secret>"
SHORTEST_KEY = 12  # characters. Anything shorter is a placeholder, and may be an ordinary word

_SECRET_NAME = re.compile(
    r"(^|_)(secrets?|passw(or)?d|pwd|passphrase|credentials?|auth(orization)?|cookie|bearer"
    r"|(api|access)?(key|token)|api_keys)$"
)
# Keys of tables and tokens of text.
_HARMLESS_NAME = re.compile(
    r"(^|_)(eos|bos|pad|unk|sep|mask|stop|start|end|answer|label|prompt|question|input|output"
    r"|text|id|task|sort|group|primary|reward|target)_(key|token)$"
)
_SECRET_TEXT = re.compile(
    r"""
      ://[^/@:\s]*:(?P<password>[^$/\s][^/\s]*)@
    | (?i:key|token|secret|password|signature|sig)=(?P<parameter>[^$&\s][^&;\s]{7,})
    | (?i:bearer)\ (?P<bearer>[\w.~+/=-]{8,})
    | (?<![\w/.-])(?P<key>(?:sk-|hf_|gh[pos]_|github_pat_|xox[bp]-|AKIA|AIza)[\w-]{16,})(?![\w/.-])
    """,
    re.VERBOSE,
)
_VARIABLE = re.compile(r"\$(?:\{([A-Za-z_]\w*)\}|([A-Z_][A-Z\d_]*))")


def redacted(text: str, keys: Iterable[str]) -> str:
    for key in (key for key in keys if len(key) >= SHORTEST_KEY):
        escaped = json.dumps(key)[1:-1]
        for spelling in (escaped.replace("/", r"\/"), escaped, key):
            text = text.replace(spelling, "[key]")
    return text


def masked(value: Any, *, by_variable: bool = False) -> Any:
    """Plain data with `HIDDEN` for each secret, which is known by its name or by its shape.

    With `by_variable`, one that an environment variable holds becomes `${VARIABLE}` instead.
    """

    def mask(text: str, is_secret: bool) -> str:
        if not is_secret:
            return _SECRET_TEXT.sub(lambda m: m[0].replace(m[str(m.lastgroup)], HIDDEN), text)
        if by_variable and _VARIABLE.fullmatch(text):
            return text
        holders = [name for name, x in os.environ.items() if x == text and name.isidentifier()]
        is_held = by_variable and holders and len(text) >= SHORTEST_KEY
        return f"${{{min(holders)}}}" if is_held else HIDDEN

    return _map_texts(mask, value)


def expanded(value: Any) -> Any:
    """With each `${VARIABLE}` that stands for a secret read. An unset one raises `KeyError`."""

    def expand(text: str, is_secret: bool) -> str:
        match = _VARIABLE.fullmatch(text) if is_secret else None
        return os.environ[match[1] or match[2]] if match else text

    return _map_texts(expand, value)


def secrets_in(value: Any) -> list[str]:
    """What `masked` would hide."""
    found: list[str] = []

    def note(text: str, is_secret: bool) -> str:
        inside = (match[str(match.lastgroup)] for match in _SECRET_TEXT.finditer(text))
        found.extend([text, *inside] if is_secret else inside)
        return text

    _map_texts(note, value)
    return found


def _map_texts(change: Callable[[str, bool], str], value: Any, is_secret: bool = False) -> Any:
    """`change` is told whether the text stands under a secret's name, or after such a flag."""
    if isinstance(value, dict):
        return {
            name: _map_texts(change, item, is_secret or _is_secret_name(name))
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        flags = (re.fullmatch(r"--[\w-]+", str(before)) for before in ["", *value])
        return [
            _map_texts(change, item, is_secret or bool(flag and _is_secret_name(flag[0])))
            for flag, item in zip(flags, value, strict=False)
        ]
    return change(value, is_secret) if isinstance(value, str) and value else value


def _is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)
