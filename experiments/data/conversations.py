"""Conversations and pairs of them, whatever file or environment they came from."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from turnax.experiments.core.errors import UserError
from turnax.experiments.core.files import atomic, local_path, writing_to
from turnax.experiments.models.template import Message
from turnax.experiments.models.template import is_trained as is_trained


@dataclasses.dataclass(frozen=True)
class Conversation:
    """Messages in OpenAI's shape. An assistant turn with `weight: 0` is not trained."""

    messages: list[Message]
    tools: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    reward: float | None = None
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)  # the row's other keys


@dataclasses.dataclass(frozen=True)
class Pair:
    """Two ways to go on from one prompt, of which nothing is trained."""

    prompt: Conversation
    chosen: list[Message]
    rejected: list[Message]

    def sides(self) -> list[Conversation]:
        start = [untrained(message) for message in self.prompt.messages]
        return [Conversation(start + s, self.prompt.tools) for s in (self.chosen, self.rejected)]


Record = Conversation | Pair


def untrained(message: Message) -> Message:
    return message | {"weight": 0} if message["role"] == "assistant" else message


def check_new_file(path: Path) -> None:
    if local_path(path).exists():
        raise UserError(f"{path} exists, and is not overwritten")


def write_records(records: Iterable[Record], path: Path) -> int:
    """Writes a new file of OpenAI-style JSON Lines, whole or not at all. Returns its row count."""
    return write_rows(map(as_row, records), path)


def write_rows(rows: Iterable[dict[str, Any]], path: Path) -> int:
    check_new_file(path := local_path(path))
    count = 0
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # backslashreplace spells a lone surrogate as JSON does.
        with (
            atomic(path) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            for row in rows:
                file.write(json.dumps(row, ensure_ascii=False) + "\n")
                count += 1
    return count


def as_row(record: Record) -> dict[str, Any]:
    if isinstance(record, Pair):
        shared = record.prompt
        lists = {"prompt": shared.messages, "chosen": record.chosen, "rejected": record.rejected}
    else:
        shared, lists = record, {"messages": record.messages}
    row: dict[str, Any] = {key: [on_the_wire(m) for m in value] for key, value in lists.items()}
    if shared.tools:
        row["tools"] = shared.tools
    if shared.reward is not None:
        row["reward"] = shared.reward
    return row | shared.extra


def on_the_wire(message: Message) -> Message:
    """OpenAI holds a call's arguments as a string, where chat templates want an object."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message
