"""What a trajectory file holds, and which of its text would be trained."""

import collections
import json
import re
from pathlib import Path
from typing import Any

from turnax.envs.turns import parse_turn
from turnax.experiments.core.errors import UserError
from turnax.experiments.data import recordings
from turnax.experiments.data.conversations import (
    Pair,
    Record,
    is_trained,
    untrained,
    write_records,
    write_rows,
)
from turnax.experiments.data.reading import Row, read_rows
from turnax.experiments.data.templated import has_marker
from turnax.experiments.models.template import Message, calls_as_text

_COUNTS = (
    "trajectories",
    "pairs",
    "assistant_turns",
    "trained_turns",
    "trained_characters",
    "tool_calls",
    "rows_labelled_false",
    "rows_with_nothing_to_train",
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def check_data(path: str | Path, *, row: int = 1) -> dict[str, Any]:
    """Counts over the whole file. `example` is row number `row`, with `+` before trained lines."""
    counts = collections.Counter(dict.fromkeys(_COUNTS, 0))
    shapes: collections.Counter[str] = collections.Counter()
    unused: collections.Counter[str] = collections.Counter()
    example = None
    for number, read in enumerate(read_rows(Path(path)), 1):
        messages = [message for part in _parts(read).values() for message in part]
        trained = [message for message in messages if is_trained(message)]
        shapes[read.shape] += 1
        counts["pairs" if isinstance(read.record, Pair) else "trajectories"] += 1
        counts["assistant_turns"] += sum(message["role"] == "assistant" for message in messages)
        counts["trained_turns"] += len(trained)
        counts["trained_characters"] += sum(len(calls_as_text(message)) for message in trained)
        counts["tool_calls"] += _count_calls(read.record, messages)
        counts["rows_labelled_false"] += read.is_labelled_false
        unused.update(sorted(read.unused_keys))
        counts["rows_with_nothing_to_train"] += not trained
        example = _show(read) if number == row else example
    if example is None:
        raise UserError(f"{path} has rows 1 to {shapes.total()}, and no row {row}")
    return {**counts, "shapes": dict(shapes), "unused_keys": dict(unused), "example": example}


def convert_data(
    path: str | Path, out: str | Path, *, pairs: bool = False, calls: bool = False
) -> int:
    """Writes any file that `check_data` reads as OpenAI-style JSON Lines. Returns the row count.

    A recordings folder gives its conversations, or else `pairs` of them, or its tool `calls`.
    """
    path, out = Path(path), Path(out)
    if pairs + calls > path.is_dir():
        raise UserError("a recordings folder can be written as pairs or as calls, one at a time")
    if not path.is_dir():
        if all(row.text_prompt and has_marker(row.text_prompt.text) for row in read_rows(path)):
            raise UserError(
                f"{path} has templated prompts, which as messages would be templated twice. "
                "Train on the file as it is."
            )
        return write_records((row.record for row in read_rows(path)), out)
    if calls:
        return write_rows(recordings.calls(path), out)
    return write_records(recordings.pairs(path) if pairs else recordings.conversations(path), out)


def _count_calls(record: Record, messages: list[Message]) -> int:
    """Those that are written in a turn's text count too, if they name one of the row's tools."""
    tools = (record.prompt if isinstance(record, Pair) else record).tools
    names = [tool["function"]["name"] for tool in tools]
    turns = (message for message in messages if message["role"] == "assistant")
    return sum(len(m.get("tool_calls") or parse_turn(m["content"], names).calls) for m in turns)


def _parts(row: Row) -> dict[str, list[Message]]:
    if not isinstance(record := row.record, Pair):
        return {"": record.messages}
    prompt = [untrained(message) for message in record.prompt.messages]
    return {"": prompt, "chosen ": record.chosen, "rejected ": record.rejected}


def _show(row: Row) -> str:
    lines = []
    for side, messages in _parts(row).items():
        for message in messages:
            text = _CONTROL.sub(lambda match: json.dumps(match[0])[1:-1], calls_as_text(message))
            mark = "+" if is_trained(message) else " "
            lines += [
                f"[{side}{message['role']}]",
                *(f"{mark} {line}" for line in text.split("\n")),
            ]
    return "\n".join(lines)
