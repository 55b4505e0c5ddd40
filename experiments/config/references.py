"""When the `${NAME}` references in a config are read.

A *private* key is one whose value turnax only passes on, such as an environment's option or an
address. It may hold a secret under any name, so a `Config` keeps its references, and they are read
where the value is used. Every other key is a setting of turnax's own, and is read on loading.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, get_args

from turnax.experiments.config.paths import CODE_KEYS, COMMAND_KEY, PATH_KEYS, located
from turnax.experiments.config.schema import Config
from turnax.experiments.config.validation import all_keys
from turnax.experiments.core import variables
from turnax.experiments.core.redaction import Names, has_secret_name, is_credential, map_leaves

Layer = dict[str, Any]

REFERENCES = "references"  # the field of a `Config` that says which settings came from variables
_OWN_KEYS = {*all_keys(Config), *CODE_KEYS, *PATH_KEYS}
_ADDRESSES = COMMAND_KEY, "harness.url", "harness.public_url", "mlflow.uri"
_ALGORITHMS = "algo.", "preference.algo."
_OPEN_SECTIONS = "env.", "endpoint.body.", *_ALGORITHMS
_BARE_REFERENCE = re.compile(r"(?<!\$)\$([A-Z_][A-Z\d_]*)")


class Written(str):
    """A text with references, as a user wrote it. A path in it is looked for in `folder` first."""

    folder: Path

    def __new__(cls, text: str, folder: Path = Path()) -> Self:
        written = super().__new__(cls, text)
        written.folder = folder
        return written


def is_private(key: str) -> bool:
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


def resolved(layer: Layer) -> Layer:
    """Reads the `Written` texts in turnax's own settings, and notes each under `REFERENCES`."""
    references = list(layer.get(REFERENCES, ()))

    def resolve(key: str, written: Any) -> Any:
        items = written if isinstance(written, list) else [written]
        if not any(isinstance(item, Written) for item in items):
            return written
        if is_private(key) and not _is_hyperparameter(key, written):
            return written
        value = map_texts(lambda text, _: _read_setting(key, text), key, written)
        references.append([key, written, value])
        return value

    layer = map_keys(resolve, layer)
    return layer | {REFERENCES: references} if references else layer


def read_private(key: str, text: str, names: Names) -> Any:
    """Returns what a text under a private key stands for."""
    if key == COMMAND_KEY:  # turnax sets these for each episode, and a shell there may read them
        return variables.expanded(text, key, keep=_is_for_the_episode)
    value = variables.expanded(text, key)
    is_text = key in _ADDRESSES or is_credential(value, names)  # a password may look like a number
    return value if is_text else variables.value_of(text, key)


def _is_for_the_episode(name: str) -> bool:
    return name.startswith("TURNAX_") and name not in os.environ


def _is_hyperparameter(key: str, written: Any) -> bool:
    """An algorithm's numbers are checked on loading, like turnax's own settings."""
    if not (key.startswith(_ALGORITHMS) and isinstance(written, str)):
        return False
    return not isinstance(read_private(key, written, (key,)), str)


def _read_setting(key: str, text: str) -> Any:
    if not isinstance(text, Written):
        return text
    read = variables.expanded if key in _TEXT_KEYS else variables.value_of
    return located(key, read(text, key), text.folder)


def _text_keys(kind: Any, start: str = "") -> Iterator[str]:
    """Yields the keys of a section that take text, in which `2024` is therefore no number."""
    for field in dataclasses.fields(kind):
        kinds = list(_kinds_in(field.type))
        if str in kinds:
            yield start + field.name
        for section in filter(dataclasses.is_dataclass, kinds):
            yield from _text_keys(section, f"{start}{field.name}.")


def _kinds_in(annotation: Any) -> Iterator[Any]:
    if isinstance(annotation, type):
        yield annotation
    for inner in get_args(annotation):
        yield from _kinds_in(inner)


_TEXT_KEYS = {*_text_keys(Config), *CODE_KEYS, *PATH_KEYS}
