"""A config's flat settings, by which runs are told apart although some values are not stored.

A secret, and the value of a variable under a private key, become a short digest. A key or a
password that a variable holds is left out of that, so it can be replaced and nothing derived from
it is stored.
"""

import functools
import hashlib
import json
import os
import re
from typing import Any

from turnax.experiments.config.loading import flatten, to_dict
from turnax.experiments.config.references import REFERENCES, Layer, is_private, read_private
from turnax.experiments.config.schema import Config
from turnax.experiments.core import variables
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.redaction import HIDDEN, Names, is_credential, map_leaves, masked

_DIGEST = re.compile(r"<hidden [0-9a-f]{8}>")
_UNKNOWN = object()  # the value of a variable that is not set


def settings(config: Config) -> Layer:
    """Returns every dotted key with a value that is fit to be stored and shown."""
    return {
        key: map_leaves(functools.partial(_comparable, key), value, (key,))
        for key, value in _written(config).items()
    }


def settings_like(config: Config, stored: Layer) -> Layer:
    """Returns `settings`, with the spelling in `stored` wherever that stands for the same value.

    A value may be given directly in one command, and through a variable in the next.
    """

    def like(key: str, written: Any, own: Any, other: Any) -> Any:
        if isinstance(own, list) and isinstance(other, list) and len(own) == len(other):
            return [like(key, *items) for items in zip(written, own, other, strict=True)]
        if own == other or not (is_hidden(own) or is_hidden(other)):
            return own
        return other if _stands_for(key, other, _value(key, written)) else own

    given = _written(config)
    return {
        key: like(key, given[key], own, stored[key]) if key in stored else own
        for key, own in settings(config).items()
    }


def is_hidden(setting: Any) -> bool:
    """Says whether a setting stands for a value that it does not show."""
    text = str(setting)
    return bool(HIDDEN in text or _DIGEST.search(text) or variables.names_in(text))


def hidden_changes(stored: Layer, given: Layer) -> list[str]:
    """Returns the keys in which two sets of settings differ only in what they hide."""

    def differs_in_sight(old: Any, new: Any) -> bool:
        if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            return any(map(differs_in_sight, old, new))
        return bool(old != new and not (is_hidden(old) and is_hidden(new)))

    changed = [key for key in given if key in stored and stored[key] != given[key]]
    return [key for key in changed if not differs_in_sight(stored[key], given[key])]


def _written(config: Config) -> Layer:
    return {key: value for key, value in flatten(to_dict(config)).items() if key != REFERENCES}


def _comparable(key: str, leaf: Any, names: Names) -> Any:
    if is_private(key) and isinstance(leaf, str) and variables.names_in(leaf):
        return _comparable_reference(key, leaf, names)
    if HIDDEN in str(leaf) or key.startswith("monitor.") or masked(leaf, names) == leaf:
        return leaf
    return _digest(_value(key, leaf))


def _comparable_reference(key: str, text: str, names: Names) -> str:
    def is_replaceable(variable: str) -> bool:
        return is_credential(os.environ.get(variable, ""), (*names, variable))

    value = _value(key, text)
    if value is _UNKNOWN:
        return str(masked(text, names))
    rest = variables.expanded(text, key, keep=lambda x: x not in os.environ or is_replaceable(x))
    if variables.is_one_reference(text) and rest == text:
        return text
    rest = masked(rest)  # a password in a URL, say
    has_credential = rest != variables.expanded_if_set(text)
    return _digest([text, rest] if has_credential else value)


def _value(key: str, leaf: Any) -> Any:
    if not (is_private(key) and isinstance(leaf, str)):
        return leaf
    try:
        return read_private(key, leaf, (key,))
    except UserError:
        return _UNKNOWN


def _stands_for(key: str, setting: Any, value: Any) -> bool:
    if value is _UNKNOWN:
        return False
    if _DIGEST.fullmatch(str(setting)):
        return bool(setting == _digest(value))
    if HIDDEN in str(setting):  # a run that has no digests can check only what lay around a secret
        around = map(re.escape, variables.expanded_if_set(str(setting)).split(HIDDEN))
        return re.fullmatch(".*".join(around), str(value), re.DOTALL) is not None
    return _value(key, setting) in (value, _UNKNOWN)


def _digest(value: Any) -> str:
    return _slow_hash(value if isinstance(value, str) else json.dumps(value, sort_keys=True))


@functools.lru_cache(1024)  # a sweep's points share their values
def _slow_hash(text: str) -> str:
    """It is slow, to make guessing costly. Its salt is fixed, so that any two runs compare."""
    data = text.encode(errors="backslashreplace")
    return f"<hidden {hashlib.scrypt(data, salt=b'turnax', n=2**14, r=8, p=1, dklen=4).hex()}>"
