"""What tools act on: a SQLite database, and plain data for a virtual API.

A world never changes. Each call works on its own copy, which becomes the episode's next world if
the call is a write and succeeds. So episodes share nothing, and a failed call leaves no trace.
"""

import contextlib
import copy
import dataclasses
import functools
import sqlite3
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_LONGEST_VALUE = 2**24  # bytes
_PRAGMA_ENDINGS = "info", "_list", "_version", "_check", "foreign_keys", "page_count", "page_size"


class State(dict[str, Any]):
    """A tool's parameter with this annotation gets the episode's own data."""


@dataclasses.dataclass(frozen=True)
class World:
    database: bytes | None  # a SQLite file
    state: Mapping[str, Any]

    def copy_state(self) -> State:
        return State(copy.deepcopy(dict(self.state)))

    def connect(self, *, writable: bool, seconds: float = float("inf")) -> sqlite3.Connection:
        """To a copy in memory, from which SQL cannot reach any file."""
        if self.database is None:
            raise ValueError("this environment has no database")
        deadline = time.monotonic() + seconds
        # An async tool uses it on the event loop's thread.
        db = sqlite3.connect(":memory:", check_same_thread=False)
        db.deserialize(self.database)
        db.row_factory = sqlite3.Row
        db.execute("PRAGMA foreign_keys = ON")
        db.execute(f"PRAGMA query_only = {int(not writable)}")
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _LONGEST_VALUE)
        db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        db.set_authorizer(_authorize)
        db.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        return db


def read_database(source: str | Path) -> bytes:
    """From a SQLite file, which is only read, a `.sql` file, or a string of SQL."""
    try:
        if isinstance(source, str) and "create " in source.lower() and "(" in source:
            return _from_script(source)
        path = Path(source).resolve()
        files = [path, path.with_name(f"{path.name}-wal")]
        return _from_file(
            path, tuple(f.stat().st_mtime_ns for f in files if f == path or f.exists())
        )
    except (sqlite3.Error, OSError, UnicodeError) as error:
        raise ValueError(f"cannot read the database: {error}") from None


@functools.lru_cache(8)  # every instance of an environment asks for the same one
def _from_file(path: Path, modified: tuple[int, ...]) -> bytes:
    if path.suffix.lower() == ".sql":
        return _from_script(path.read_text("utf-8-sig"))
    with _in_memory() as db, contextlib.closing(_read_only(path)) as file:
        file.backup(db)
        return _image(db)


@functools.lru_cache(8)
def _from_script(script: str) -> bytes:
    with _in_memory() as db:
        db.executescript(script)
        return _image(db)


def _image(db: sqlite3.Connection) -> bytes:
    if not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
        raise ValueError("the database has no tables")
    image = db.serialize()
    return image[:18] + b"\x01\x01" + image[20:]  # memory cannot open a file that is marked as WAL


def _read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)


@contextlib.contextmanager
def _in_memory() -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        yield db


def _authorize(action: int, name: str | None, *_: object) -> int:
    """Some pragmas reach beyond the connection, so only harmless ones pass."""
    refused = action == sqlite3.SQLITE_PRAGMA and not str(name).lower().endswith(_PRAGMA_ENDINGS)
    return sqlite3.SQLITE_DENY if refused else sqlite3.SQLITE_OK
