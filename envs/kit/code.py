"""Final answers that are code. turnax checks their syntax, and never runs them itself."""

import ast
import contextlib
import dataclasses
import sqlite3
import warnings
from typing import Literal

from turnax.envs.kit.tools import Function, Tool


@dataclasses.dataclass(frozen=True)
class Code:
    """`run` is a tool with one argument, the code. What it returns is judged as the answer."""

    language: Literal["python", "sql"]
    run: Function | Tool

    def __post_init__(self) -> None:
        if self.language not in ("python", "sql"):
            raise ValueError(f"the language is 'python' or 'sql', not {self.language!r}")

    def is_valid(self, source: str) -> bool:
        return bool(source.strip()) and (_is_python if self.language == "python" else _is_sql)(
            source
        )


def _is_python(source: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            ast.parse(source.strip())
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def _is_sql(source: str) -> bool:
    """One statement that SQLite can parse, whether or not its tables exist."""
    ends = [i + 1 for i, c in enumerate(source) if c == ";"]
    if (end := next((i for i in ends if _is_whole(source[:i])), None)) and source[end:].strip():
        return False
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.set_authorizer(lambda *_: sqlite3.SQLITE_DENY)  # a pragma acts as it is parsed
        try:
            db.execute(f"EXPLAIN {source}")
        except (sqlite3.Error, ValueError) as error:
            return str(error).startswith(("not authorized", "no such"))
    return True


def _is_whole(source: str) -> bool:
    return sqlite3.complete_statement(source.replace("\0", " ").encode(errors="replace").decode())
