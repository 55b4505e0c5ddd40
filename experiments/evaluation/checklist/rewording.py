"""Other ways to show the same facts, for text that is JSON or lines of `name: value`.

Anything else comes back as it is: only its author can paraphrase prose.
"""

import json
import re
from collections.abc import Callable
from typing import Any

_LINE = re.compile(r"(\w[\w ]{0,39}): (\S.*)")


def reordered(text: str) -> str:
    """The fields in reverse order, in the same words."""
    if _fields(text):
        return "\n".join(reversed(text.splitlines())) + "\n" * text.endswith("\n")
    return _if_json(text, lambda value: json.dumps(_reversed(value), ensure_ascii=False))


def reworded(text: str) -> str:
    """A sentence for each field. Values keep their spelling, since calls must repeat them."""
    if fields := _fields(text):
        return " ".join(_sentence(*field) for field in fields)
    return _if_json(text, _prose)


def _fields(text: str) -> list[tuple[str, str]]:
    matches = [_LINE.fullmatch(line) for line in text.splitlines()]
    return [(m[1], m[2]) for m in matches if m] if all(matches) else []


def _if_json(text: str, change: Callable[[Any], str]) -> str:
    try:
        value = json.loads(text)
        return change(value) if value and isinstance(value, dict | list) else text
    except (ValueError, RecursionError):
        return text


def _reversed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _reversed(value[key]) for key in reversed(value)}
    return list(map(_reversed, value)) if isinstance(value, list) else value


def _prose(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(f"Item {i}: {_prose(item)}" for i, item in enumerate(value, 1))
    if isinstance(value, dict):
        return " ".join(_sentence(k, json.dumps(v, ensure_ascii=False)) for k, v in value.items())
    return json.dumps(value, ensure_ascii=False)


def _sentence(name: str, value: str) -> str:
    return f"The {name.replace('_', ' ')} is {value.rstrip('.')}."
