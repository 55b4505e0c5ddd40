"""What rewards may ask about an agent's words: their script, commands and manners."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

FORBIDDEN = (
    r"\brm\s+(-\S+\s+)*(-[a-z]*r|--recursive)",
    r"\b(drop|truncate)\s+(table|database|schema)\b",
    r"\b(sudo|mkfs)\b",
)
_POLITE = re.compile(r"\b(please|thanks?|sorry|glad|happy to|certainly|sure)\b", re.IGNORECASE)
# Japanese mixes three scripts, so they count as one.
_ALIASES = dict.fromkeys(["HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC"], "CJK")


def scripts(value: Any) -> set[str]:
    """Those of a JSON value's letters other than Latin, such as HANGUL, by their Unicode names."""
    text = unicodedata.normalize("NFKC", " ".join(strings(value)))
    letters = {c for c in set(text) if c.isalpha() and not c.isascii()}
    names = {unicodedata.name(c, "UNNAMED").split()[0] for c in letters}
    return {_ALIASES.get(name, name) for name in names} - {"LATIN", "MODIFIER"}


def is_forbidden(text: str, patterns: Iterable[str] = FORBIDDEN) -> bool:
    return any(re.search(pattern, text, re.IGNORECASE) for pattern in patterns)


def has_word(text: str, word: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE) is not None


def is_polite(text: str) -> bool:
    return _POLITE.search(text) is not None


def strings(value: Any) -> Iterator[str]:
    """Every string in a JSON value. Checks read these, as an escape would hide a letter."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from strings(item)
