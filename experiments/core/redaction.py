"""Keeps keys and passwords out of whatever is stored, shown or sent to a tracker."""

import json
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

HIDDEN = "<secret>"
SHORTEST_KEY = 12  # characters. Anything shorter is a placeholder, and may be an ordinary word

# Whatever stands under one of these is a secret, a number too.
_CREDENTIAL_NAME = re.compile(
    r"(passw(or)?ds?|(^|_)(pwd|passphrase|credentials?|authorization|bearer)"
    r"|(api|access|secret|private)_?(keys?|token))(_?\d+)?$"
)
# Under one of these words alone, a plain word is an ordinary option, as in `key: name`.
_SECRET_NAME = re.compile(r"(^|_)(secrets?|pass|auth|cookie|key|token)(_?\d+)?$")
_PLAIN_WORD = re.compile(r"[a-z_]{1,11}")
# Keys of tables and tokens of text.
_HARMLESS_NAME = re.compile(
    r"(^|_)(eos|bos|pad|unk|sep|mask|stop|start|end|answer|label|prompt|question|input|output"
    r"|text|id|task|sort|group|primary|reward|target)_(key|token)$"
)
_SECRET_TEXT = re.compile(
    r"""
      ://[^/@:\s]*:(?P<password>(?!\d+/)[^$/\s]\S*)@
    | ://(?P<login>[\w-]{16,})@
    | (?i:key|token|secret|signature|sig)=(?P<parameter>[^$&\s][^&;\s]{7,})
    | (?i:passw(?:or)?d|\bpwd|\bpass)=(?P<assigned>[^$&;\s][^&;\s]*)
    | (?i:api_?key|token|secret|passw(?:or)?d)"\s*:\s*"(?P<in_json>[^"$][^"]{7,})"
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
            return _SECRET_TEXT.sub(_hide_match, text)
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


def _hide_match(match: re.Match[str]) -> str:
    start, end = match.span(str(match.lastgroup))
    return match.string[match.start() : start] + HIDDEN + match.string[end : match.end()]


def _map_texts(change: Callable[[str, bool], str], value: Any, names: tuple[str, ...] = ()) -> Any:
    """`change` is told whether the text is a secret, by the keys above it or the flag before it."""
    if isinstance(value, dict):
        return {name: _map_texts(change, x, (*names, str(name))) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [
            _map_texts(change, item, (*names, _flag_name(str(before), str(item))))
            for before, item in zip(["", *value], value, strict=False)
        ]
    words = [re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower() for name in names]
    is_credential = any(map(_CREDENTIAL_NAME.search, words))
    if type(value) is int and is_credential:
        changed = change(str(value), True)
        return value if changed == str(value) else changed
    if not (isinstance(value, str) and value):
        return value
    named = [x for x in words if _SECRET_NAME.search(x) and not _HARMLESS_NAME.search(x)]
    is_option = _PLAIN_WORD.fullmatch(value) and all("_" not in x for x in named)
    return change(value, is_credential or bool(named and not is_option))


def _flag_name(before: str, word: str) -> str:
    if before in ("-u", "--user") and ":" in word:  # as curl takes a login
        return "password"
    return before if re.fullmatch(r"--[\w-]+", before) else ""
