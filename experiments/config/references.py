"""When the `${NAME}` references in a config are read.

A *private* key is one whose value turnax only passes on, such as an environment's option or an
address. It may hold a secret under any name, so a `Config` keeps its references, and they are read
where the value is used. Every other key is a setting of turnax's own, and is read on loading.
"""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from turnax.experiments.config.env_lists import as_env_key
from turnax.experiments.config.paths import (
    CODE_KEYS,
    COMMAND_KEY,
    MCP,
    PATH_KEYS,
    TOOLS_KEY,
    located,
    map_paths,
)
from turnax.experiments.config.schema import STAGE_NAMES, Config
from turnax.experiments.config.validation import all_keys
from turnax.experiments.core import variables
from turnax.experiments.core.declared_types import declared_types
from turnax.experiments.core.redaction import Names, has_secret_name, is_key, map_leaves

Layer = dict[str, Any]
Taker = Callable[..., Any]  # the function or the class whose parameters a section's options are

REFERENCES = "references"  # the field of a `Config` that says which settings came from variables
_OWN_KEYS = {*all_keys(Config), *CODE_KEYS, *PATH_KEYS}
_ADDRESSES = COMMAND_KEY, TOOLS_KEY, "harness.url", "harness.public_url", "mlflow.uri"
HYPERPARAMETERS = "algo.", "preference.algo.", *(f"{stage}.optimizer." for stage in STAGE_NAMES)
_OPEN_SECTIONS = "env.", "endpoint.body.", *HYPERPARAMETERS
_TEXT_KEYS = {*_ADDRESSES, *CODE_KEYS, *PATH_KEYS}
_BARE_REFERENCE = re.compile(r"(?<!\$)\$([A-Z_][A-Z\d_]*)")


class Written(str):
    """A text with references, as a user wrote it. A path in it is looked for in `folder` first."""

    folder: Path

    def __new__(cls, text: str, folder: Path = Path()) -> Self:
        written = super().__new__(cls, text)
        written.folder = folder
        return written


def is_private(key: str) -> bool:
    key = as_env_key(key)
    return key in _ADDRESSES or (key.startswith(_OPEN_SECTIONS) and key not in _OWN_KEYS)


def map_keys(change: Callable[[str, Any], Any], layer: Layer, start: str = "") -> Layer:
    """Returns the layer with `change(dotted key, value)` in place of each value."""
    return {
        key: map_keys(change, value, f"{start}{key}.")
        if isinstance(value, dict)
        else change(f"{start}{key}", value)
        for key, value in layer.items()
    }


def map_texts(change: Callable[[str, Names], Any], key: str, value: Any) -> Any:
    """Returns a key's value with `change(text, its names)` in place of each text in it."""

    def change_text(leaf: Any, names: Names) -> Any:
        return change(leaf, names) if isinstance(leaf, str) else leaf

    return map_leaves(change_text, value, (key,))


def marked(key: str, value: Any, folder: Path) -> Any:
    """Returns a user's value with `Written` for each text in it that has a reference."""

    def mark(text: str, names: Names) -> str:
        if isinstance(text, Written):
            return text
        text = with_braces(key, text, names)
        return Written(text, folder) if variables.REFERENCE.search(text) else text

    return map_texts(mark, key, value)


def with_braces(key: str, text: str, names: Names) -> str:
    """`$NAME` is short for `${NAME}` in MLflow's address, and as the whole of a secret."""
    is_whole_secret = is_private(key) and has_secret_name(names) and _BARE_REFERENCE.fullmatch(text)
    return _BARE_REFERENCE.sub(r"${\1}", text) if is_whole_secret or key == "mlflow.uri" else text


def resolved(layer: Layer, parts: Mapping[str, Taker] | None = None) -> Layer:
    """Reads the `Written` texts in turnax's own settings, and notes each under `REFERENCES`.

    `parts` has the function that takes each option of an algorithm or an optimiser. Those that are
    not text are read too, since they are checked on loading.
    """
    references = list(layer.get(REFERENCES, ()))

    def resolve(key: str, written: Any) -> Any:
        items = written if isinstance(written, list) else [written]
        if not any(isinstance(item, Written) for item in items):
            return written
        if is_private(key):
            value = _hyperparameter(key, written, parts or {})
            if isinstance(value, str | list):
                return written
        else:
            value = map_texts(lambda text, _: _read_setting(key, text), key, written)
        references.append([key, written, value])
        return value

    layer = map_keys(resolve, layer)
    return layer | {REFERENCES: references} if references else layer


def read_private(key: str, text: str, names: Names, taker: Taker | None = None) -> Any:
    """Returns what a text under a private key stands for, in the type that `taker` declares."""
    if key == COMMAND_KEY:  # turnax sets these for each episode, and a shell there may read them
        return variables.expanded(text, key, keep=_is_for_the_episode)
    if as_env_key(key) == TOOLS_KEY and text.startswith(MCP):  # by word, so no value is split
        return map_paths(key, text, lambda word: variables.expanded(word, key))
    types = _declared(key, names, taker)
    if not types and is_key(variables.expanded(text, key), names):
        types = {str}
    return variables.value_of(text, key, types)


def _is_for_the_episode(name: str) -> bool:
    return name.startswith("TURNAX_") and name not in os.environ


def _hyperparameter(key: str, written: Any, parts: Mapping[str, Taker]) -> Any:
    """Reads a text under one of the options in `parts`, and returns anything else as it is."""
    for option, function in parts.items():
        if isinstance(written, str) and f"{key}.".startswith(f"{option}."):
            return read_private(key, written, (key,), function)
    return written


def _read_setting(key: str, text: str) -> Any:
    if not isinstance(text, Written):
        return text
    return located(key, variables.value_of(text, key, setting_types(key)), text.folder)


def setting_types(key: str) -> set[type]:
    """Returns the scalar types that turnax itself declares for a key."""
    key = as_env_key(key)
    if key in _TEXT_KEYS:
        return {str}
    return {float} if key == "env.invalid_reward" else declared_types(Config, key.split("."))


def _declared(key: str, names: Names, taker: Taker | None) -> set[type]:
    if (types := setting_types(key)) or taker is None:
        return types
    section = next(start for start in _OPEN_SECTIONS if key.startswith(start))
    return declared_types(taker, ".".join(names).removeprefix(section).split("."))
