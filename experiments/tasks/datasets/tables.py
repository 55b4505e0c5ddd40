"""A CSV file of prompts, whose cells are all text, as rows of typed values."""

import ast
import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from turnax.experiments.data.csv_table import read_table

_NESTED = "reward_model", "extra_info"  # verl's columns that hold objects
_INTEGER = re.compile(r"[-+]?(?:0|[1-9]\d{0,17}|[1-9]\d{0,2}(?:,\d{3}){1,5})")
_DECIMAL = re.compile(
    rf"(?:{_INTEGER.pattern}(?:\.\d*)?|[-+]?\.\d+)(?:e[-+]?\d+)?|[-+]?inf(?:inity)?", re.IGNORECASE
)
# What pandas, and so `datasets`, reads as a missing value.
_MISSING = re.compile(r"|-?nan|#?n/?a|#n/a n/a|<na>|null|none|-?1\.#(?:ind|qnan)", re.IGNORECASE)


class _Cell:
    """A number that also acts as its text.

    A CSV file cannot say which it means, and with the wrong one no answer would ever equal it.
    """

    def __new__(cls, text: object) -> Self:
        return super().__new__(cls, str(text).replace(",", ""))  # type: ignore[call-arg]

    def __init__(self, text: str) -> None:
        self._text = text.strip()

    def __eq__(self, other: object) -> bool:
        return other == self._text if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()

    def __str__(self) -> str:
        return self._text

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_text"), name)


class _Integer(_Cell, int):
    pass


class _Float(_Cell, float):
    pass


def table_rows(path: Path, prompt: str, encoding: str | None) -> list[tuple[str, Any]]:
    table = read_table(path, encoding)
    rows: list[dict[str, Any]] = [{} for _ in table.rows]
    for name in filter(None, table.columns):  # pandas leaves its index unnamed
        cells = [row[name].replace("\r\n", "\n") for row in table.rows]
        outer, dot, inner = name.partition(".")
        values = cells if name.lower() == prompt.lower() else _typed(name, cells)
        for row, value in zip(rows, values, strict=True):
            if dot and outer in _NESTED:
                row.setdefault(outer, {})[inner] = value
            else:
                row[name] = value
    return [(f"{path}, row {i}", row) for i, row in enumerate(rows, 1)]


def _typed(name: str, cells: list[str]) -> list[Any]:
    """A column of numbers or of truth values gets that type, as it does in `datasets`.

    In such a column `NaN` or `n/a` is a missing value. In a column of text it may be the answer.
    """
    present = [cell.strip() for cell in cells if not _is_missing(cell)]
    if read := _reader(name, present):
        return [None if _is_missing(cell) else read(cell) for cell in cells]
    return [cell if cell.strip() else None for cell in cells]


def _reader(name: str, present: list[str]) -> Callable[[str], Any] | None:
    """Returns what reads a cell of this column, or None if the column is text."""
    if name in _NESTED:
        return decoded
    if not present or name.endswith("ground_truth"):  # verl's functions need text
        return None
    if all(map(_INTEGER.fullmatch, present)):
        return _Integer
    if all(map(_DECIMAL.fullmatch, present)):
        return _Float
    if all(cell.lower() in ("true", "false") for cell in present):
        return lambda cell: cell.strip().lower() == "true"
    return None


def _is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell.strip()))


def decoded(text: str) -> Any:
    """JSON, or a Python literal as pandas writes one, or else the text."""
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return read(text.strip())
    return text
