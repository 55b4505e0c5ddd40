"""Reads trajectory and preference files into conversations and pairs."""

import collections
import dataclasses
import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from turnax.experiments.core.errors import UserError
from turnax.experiments.data.conversations import Conversation, Pair, Record, untrained
from turnax.experiments.data.fields import BadField, Fields, expect, flag
from turnax.experiments.data.json_rows import json_rows
from turnax.experiments.data.layouts import find_layout, keys_beside_prompt, text_prompt
from turnax.experiments.data.messages import read_messages
from turnax.experiments.data.padding import is_padded, unpadded
from turnax.experiments.data.tools import Json, read_tools
from turnax.experiments.models.template import Message

_log = logging.getLogger(__name__)
_TOOLS = "tools", "functions", "tool_defs"
_LABELS = "label", "kto_tag"
_MOST_NAMED = 20  # unused keys, in a warning


class TextPrompt(NamedTuple):
    """A prompt that is written as one text, and so may have been through a chat template."""

    text: str
    added_keys: list[str]  # of the row, whose text the record's prompt has too


@dataclasses.dataclass(frozen=True)
class Row:
    line: int  # or in Parquet, its number
    where: str  # for messages
    shape: str
    record: Record
    is_labelled_false: bool  # as KTO's undesirable examples are. None of its turns is trained
    unused_keys: set[str]
    text_prompt: TextPrompt | None


def raw_rows(path: Path) -> Iterator[tuple[int, str, Any]]:
    """Each row of a JSON or Parquet file, with its line and its name for messages."""
    if is_parquet := path.suffix.lower() in (".parquet", ".pq"):
        from turnax.experiments.data.parquet_rows import parquet_rows  # pyarrow is slow to import
    line = 0
    for line, value in (parquet_rows if is_parquet else json_rows)(path):
        yield line, f"{path}, {'row' if is_parquet else 'line'} {line}", value
    if not line:
        raise UserError(f"{path} has no rows")


def read_rows(path: Path) -> Iterator[Row]:
    """Every row, or an error that names the line and the field. None is ever left out."""
    for line, where, value in raw_rows(path):
        try:
            yield Row(line, where, *_read(value))
        except BadField as error:
            raise UserError(f"{where}, {error}") from None


def rows_to_train(path: Path, also_used: Collection[str] = ()) -> Iterator[Row]:
    """After the last row, it names the keys that were not used."""
    unused: collections.Counter[str] = collections.Counter()
    for row in read_rows(path):
        unused.update(sorted(row.unused_keys.difference(also_used)))
        yield row
    if unused:
        names = ", ".join(repr(name) for name, _ in unused.most_common(_MOST_NAMED))
        more = f", and {len(unused) - _MOST_NAMED} more" * (len(unused) > _MOST_NAMED)
        _log.warning("%s: these keys are not used: %s%s", path, names, more)


def _read(value: Any) -> tuple[str, Record, bool, set[str], TextPrompt | None]:
    row = Fields(value, "", "an object")
    if is_padded(value):
        row = Fields(unpadded(value, _tools(row)), "", "an object")
    for media, field in row.take_all("images", "videos", "audios"):
        if media:
            raise BadField(field, "only text can be trained on")
    layout = find_layout(row)
    is_eto = _is_sharegpt(row.left.get("chosen"))
    name = layout.name.replace("TRL", "ETO") if is_eto else layout.name
    given = dict(row.left)
    messages, *sides = layout.read(row)
    text = text_prompt(given, row.left, messages)
    prompt = TextPrompt(text, keys_beside_prompt(given)) if text else None

    system, field = row.take("system", "system_prompt")
    if system:
        first = read_messages([{"role": "system", "content": system}], field, row, "\n")
        messages = messages if messages[:1] == first else first + messages
    reward, _ = row.take("reward")
    if reward is not None and not abs(expect(reward, int | float, "reward", "a number")) < 1e300:
        raise BadField("reward", "expected a finite number")
    tools, extra = _tools(row), dict(row.left)
    tools, used = (tools, set()) if tools else _tools_in_messages(messages)
    labels = [flag(row.take(key)[0]) for key in _LABELS if not sides and _is_flag(row, key)]
    if is_false := False in labels:
        messages = list(map(untrained, messages))

    conversation = Conversation(messages, tools, None if reward is None else float(reward), extra)
    unused = {key for key in row.unused() if key.rpartition("[].")[2] not in used}
    record = Pair(conversation, *sides) if sides else conversation
    return name, record, is_false, unused, prompt


def _tools(row: Fields) -> list[Json]:
    return [tool for value, field in row.take_all(*_TOOLS) for tool in read_tools(value, field)]


def _tools_in_messages(messages: list[Message]) -> tuple[list[Json], set[str]]:
    """Some files give the schemas to the first message. Also the keys that held them."""
    keys = {key for key in _TOOLS if messages and key in messages[0]}
    return [tool for key in sorted(keys) for tool in read_tools(messages[0].pop(key), key)], keys


def _is_flag(row: Fields, key: str) -> bool:
    return flag(row.left.get(key)) is not None


def _is_sharegpt(messages: Any) -> bool:
    return isinstance(messages, list) and any(isinstance(m, dict) and "from" in m for m in messages)
