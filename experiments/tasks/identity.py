"""What a task is, as a number that is equal for equal tasks.

A *key* stands for a whole task. A *mark* stands for the messages that open one, which is all that
a row of a data file shows of it.
"""

import hashlib
import json
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from turnax.envs.turns import split_reasoning
from turnax.experiments.data.conversations import Pair, Record
from turnax.experiments.data.turn_markers import readings
from turnax.experiments.models.template import Message

Key = int  # of 64 bits

_ID_FIELDS = "id", "task_id", "instance_id", "uuid"  # which name a task, and are no part of it


class Marks(NamedTuple):
    question: Key  # without any system message
    whole: Key


def exact_key(value: Any) -> Key:
    """Takes JSON data, as a program gives it."""
    return _digest(json.dumps(value, sort_keys=True))


def content_key(content: Any) -> Key:
    """Takes JSON data as people write it, so case, spacing and the order of keys do not count."""
    return exact_key(_normal(content))


def without_id(task: Any, fields: Sequence[str] = ()) -> Any:
    """The named fields of a task, or else all but its id. An id alone is all that there is."""
    if not isinstance(task, dict):
        return task
    if fields:
        return [task.get(name) for name in fields]
    return {name: value for name, value in task.items() if name not in _ID_FIELDS} or task


def prompt_marks(messages: Sequence[Message]) -> Marks:
    """The marks of a task's prompt, less any beginning of the answer."""
    *_, last = _marks_before_turns([*messages, {"role": "assistant", "content": ""}])
    return last


def row_marks(record: Record) -> set[Key]:
    """The marks of every task that a row of a data file could be an episode of."""
    conversation = record.prompt if isinstance(record, Pair) else record
    messages = record.sides()[0].messages if isinstance(record, Pair) else record.messages
    marks = _conversation_marks(messages)
    if messages and messages[0]["role"] == "user":  # which may be a templated prompt
        for prompt in readings(messages[0]["content"], is_declared=True):
            marks |= _conversation_marks([*prompt, *messages[1:]])
    if conversation.extra.get("split") == "eval":
        marks |= set(map(as_evaluated, marks))
    if (task := conversation.extra.get("task")) is not None:  # as a harness's recordings have it
        marks.add(content_key(task))
    return marks


def as_evaluated(mark: Key) -> Key:
    """The mark of a row that says it comes from an evaluation, however common its prompt is."""
    return mark ^ 1


def as_later(mark: Key) -> Key:
    """The mark of a question in any turn of a row.

    Only a dataset's tasks have it. In an environment, a later message is an observation.
    """
    return mark ^ 2


def _conversation_marks(messages: Sequence[Message]) -> set[Key]:
    marks = {mark for both in _marks_before_turns(messages) for mark in both}
    asked = (message for message in messages[:-1] if message["role"] == "user")
    return marks | {as_later(prompt_marks([message]).question) for message in asked}


def _marks_before_turns(messages: Sequence[Message]) -> Iterator[Marks]:
    question, whole, previous = 0, 0, None
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "assistant" and isinstance(text, str):
            _, text = split_reasoning(text)  # many templates drop an earlier turn's reasoning
        text = _normal(text)
        if role == "assistant" and previous != "assistant":
            yield Marks(question, whole)
        previous = role
        if role == "system":
            whole = _digest(f"{whole} {text}")
        elif whole == question:
            question = whole = _digest(f"{question} {text}")
        else:
            question, whole = _digest(f"{question} {text}"), _digest(f"{whole} {text}")


def _normal(value: Any) -> Any:
    if isinstance(value, str):
        return " ".join(unicodedata.normalize("NFC", value).casefold().split())
    if isinstance(value, dict):
        return {key: _normal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_normal(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _digest(text: str) -> Key:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())
