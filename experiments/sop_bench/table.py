"""Reads a CSV file, as pandas writes it or as Excel saves it."""

import codecs
import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from turnax.experiments.errors import UserError

_DECIMAL_COMMA = re.compile(r"-?([0-9]+|[0-9]{1,3}([.\s][0-9]{3})+),[0-9]+")


class Table(NamedTuple):
    columns: list[str]
    rows: list[dict[str, str]]
    is_plain: bool  # UTF-8 with commas, and nothing to clean

    def write(self, path: Path) -> None:
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, self.columns)
            writer.writeheader()
            writer.writerows(self.rows)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def decode(path: Path, encoding: str | None, fallback: str | None = None) -> tuple[str, str]:
    """The file's text and its encoding. `encoding` is for what is not Unicode."""
    data = read_bytes(path)
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for name in ["utf-16"] if wide else filter(None, ["utf-8-sig", encoding or "cp949", fallback]):
        try:
            text = data.decode(name)
        except UnicodeError:
            continue
        except LookupError:
            raise UserError(f"env.encoding: there is no text encoding {name!r}") from None
        if "\0" not in text and (name != "cp949" or encoding or _is_korean(text)):
            return text, name
    raise UserError(
        f"{path} is not text in UTF-8, UTF-16 or {encoding or 'CP949'}. "
        "Save it as UTF-8, or name its encoding, as in env.encoding=cp1252."
    )


def read_table(path: Path, encoding: str | None) -> Table:
    text, used = decode(path, encoding)
    if hint := re.match(r"sep=(.)\r?\n", text):
        delimiter, text = hint[1], text[hint.end() :]
    else:
        header = re.sub(r'"[^"]*"', "", text.lstrip()[:100_000]).splitlines()[:1]
        delimiter = max(",;\t", key="".join(header).count)
    csv.field_size_limit(max(csv.field_size_limit(), 2**24))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    try:
        lines = [(reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}") from None
    filled = [(line, cells) for line, cells in lines if any(cell.strip() for cell in cells)]
    if len(filled) < 2:
        raise UserError(f"{path} needs a header and at least one row")

    (first, header), *body = filled
    width = max(i + 1 for i, name in enumerate(header) if name.strip())
    columns = [name.strip() for name in header[:width]]
    if twice := [name for name in columns if columns.count(name) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]!r}")
    rows = []
    for line, cells in body:
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            header_has = f"the header on line {first} has {width}"
            raise UserError(f"{path}, line {line}: {len(cells)} cells, and {header_has}")
        if delimiter == ";":  # where Excel separates with semicolons, 0.5 is written 0,5
            cells = [_with_point(c) if _DECIMAL_COMMA.fullmatch(c) else c for c in cells]
        rows.append(dict(zip(columns, cells, strict=False)))
    tidy = columns == header and len(filled) == sum(bool(cells) for _, cells in lines)
    return Table(columns, rows, tidy and not hint and (used, delimiter) == ("utf-8-sig", ","))


def _with_point(number: str) -> str:
    return re.sub(r"[.\s]", "", number).replace(",", ".")


def _is_korean(text: str) -> bool:
    """Western text can decode as CP949 too, but into syllables that Korean hardly uses."""
    letters = [c for c in text if not c.isascii()]
    return 2 * sum(len(c.encode("euc_kr", "ignore")) == 2 for c in letters) > len(letters)
