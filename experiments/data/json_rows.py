"""The rows of a JSON array or a JSON Lines file, one at a time, with their line numbers."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from turnax.experiments.core.errors import UserError
from turnax.experiments.core.files import open_text

MAX_ROW_CHARACTERS = 8_000_000
MAX_DEPTH = 64

_FORMATS = (
    "The file does not begin as JSON does. If it is gzip or Parquet, end its name with .gz or "
    ".parquet. No other format is read."
)
_CHUNK = 1 << 16
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have a BOM in the middle
_NOT_UTF8 = re.compile("[\udc80-\udcff\0]")


class BadJSON(ValueError):
    """JSON that more text would not mend."""


def json_rows(path: Path) -> Iterator[tuple[int, Any]]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with open_text(path, errors="surrogateescape", opener=opener) as file:
        text, start = _Text(file), ""
        try:
            start = text.peek()
            yield from _array(text) if start == "[" else _values(text)
        except BadJSON as error:
            cause = str(error) if start in "[{" else f"{error}. {_FORMATS}".replace("..", ".")
            raise UserError(f"{path}, line {text.line}: {cause}") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"cannot unpack {path}: {error}") from None


def parse_json(text: str) -> Any:
    """JSON that a row holds as a string, under the same limits."""
    try:
        value, end = _decode(text.strip(), 0)
    except json.JSONDecodeError as error:
        raise BadJSON(f"not valid JSON ({error.msg})") from None
    if end < len(text.strip()):
        raise BadJSON("not valid JSON (more text follows it)")
    return value


class _Text:
    """A window on a file, which holds the current row and little more."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._buffer, self._at, self.line = file, "", 0, 1

    def peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            assert space is not None
            self.skip(space.end() - self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def skip(self, count: int) -> None:
        self.line += self._buffer.count("\n", self._at, self._at + count)
        self._at += count

    def row(self) -> tuple[int, Any]:
        too_long = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters"
        while True:
            try:
                value, end = _decode(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                if _NOT_UTF8.search(self._buffer, self._at, error.pos + 2):
                    raise BadJSON("not UTF-8 text. Save the file as UTF-8.") from None
                # Only a fault at the window's edge can be the window's doing.
                at_edge = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < 16
                if at_edge and len(self._buffer) - self._at > MAX_ROW_CHARACTERS:
                    raise BadJSON(too_long) from None
                if not (at_edge and self._read_more()):
                    line = self.line + self._buffer.count("\n", self._at, error.pos)
                    reason = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise BadJSON(f"the row is not valid JSON ({reason}, on line {line})") from None
        if end - self._at > MAX_ROW_CHARACTERS:
            raise BadJSON(too_long)
        if _NOT_UTF8.search(self._buffer, self._at, end):
            raise BadJSON("not UTF-8 text. Save the file as UTF-8.")
        line = self.line
        self.skip(end - self._at)
        return line, value

    def _read_more(self) -> bool:
        """Doubles what is unread, so that a long row is parsed in linear time all told."""
        more = self._file.read(max(_CHUNK, len(self._buffer) - self._at))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def _values(text: _Text) -> Iterator[tuple[int, Any]]:
    while text.peek():
        yield text.row()


def _array(text: _Text) -> Iterator[tuple[int, Any]]:
    text.skip(1)
    while text.peek() not in ("]", ""):
        yield text.row()
        if text.peek() == ",":
            text.skip(1)
        elif text.peek() not in ("]", ""):
            raise BadJSON("expected a comma between rows")
    if not text.peek():
        raise BadJSON("the file ends before its closing ]")
    text.skip(1)
    if text.peek():
        raise BadJSON("more text follows the closing ]")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, item in pairs:
        if key in value:
            raise BadJSON(f"the key {key[:40]!r} comes twice in one object")
        value[key] = item
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)


def _decode(text: str, start: int) -> tuple[Any, int]:
    too_deep = BadJSON(f"nested more than {MAX_DEPTH} levels deep")
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise too_deep from None
    except (json.JSONDecodeError, BadJSON):
        raise
    except ValueError:
        raise BadJSON("a number has too many digits") from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (level := [x for x in level if isinstance(x, dict | list)]):
            return value, end
        level = [y for x in level for y in (x.values() if isinstance(x, dict) else x)]
    raise too_deep
