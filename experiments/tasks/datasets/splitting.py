"""Which rows of a dataset are the same task, and which of them are held out."""

import collections
import dataclasses
import itertools
import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from turnax.experiments.core.errors import UserError, suggestion
from turnax.experiments.models.template import Message
from turnax.experiments.tasks.datasets.dataset import PromptDataset
from turnax.experiments.tasks.datasets.rows import Row
from turnax.experiments.tasks.identity import Key, Marks, as_later, content_key, prompt_marks
from turnax.experiments.tasks.pools import Split, split_by_content, split_tasks
from turnax.experiments.tasks.splits import Needs, Pool, choose_split

# Stock questions, about whatever the system message holds, are few or are each asked often.
_FEW_QUESTIONS, _OFTEN = 20, 10


class _Prompt(NamedTuple):
    """One way to read a row's prompt as messages. Templated text may have several."""

    messages: list[Message]
    marks: Marks

    @property
    def system(self) -> str:
        return str(self.messages[0]["content"]) if self.messages[0]["role"] == "system" else ""


def split_dataset(path: Path, dataset: PromptDataset, needs: Needs) -> tuple[PromptDataset, Split]:
    """Gives the dataset with only the rows that are trained on or evaluated.

    A question stays on one side under any system message, which may only word it differently.
    """
    rows, options = dataset.tasks, dataset.options
    readings = {"train": [_readings(row, options.templated) for row in rows["train"]]}
    readings["eval"] = readings["train"]
    if options.eval_tasks:
        readings["eval"] = [_readings(row, options.templated) for row in rows["eval"]]
    prompts = _choose_readings(readings)
    # Formats 1 and 2, which kept no record of their tasks, always split by the question, and took
    # the whole of a templated prompt for it.
    is_old_split = not needs.history.has_all_tasks
    by_system = not is_old_split and _has_stock_questions(prompts["train"])

    def keys(side: str, ids: np.ndarray) -> list[Key]:
        if options.task_key:
            return [content_key(_named(rows[side][i], options.task_key)) for i in ids]
        own = (prompts[side][i].marks for i in ids)
        return [both.whole if by_system else both.question for both in own]

    def marks(side: str, ids: np.ndarray) -> list[set[Key]]:
        return [_possible_marks(readings[side][i]) for i in ids]

    if options.eval_tasks:
        ids = split_tasks(str(path), len(rows["train"]), len(rows["eval"]))
    elif options.task_key:
        ids = split_by_content([_named(row, options.task_key) for row in rows["train"]])
    elif is_old_split:
        ids = split_by_content([_content(row.messages, with_system=False) for row in rows["train"]])
    else:
        ids = split_by_content([_content(x.messages, by_system) for x in prompts["train"]])
    if not len(ids["train"]):
        raise UserError(f"{path} needs two different tasks, so that one can be held out")
    split = choose_split(Pool(ids=ids, keys=keys, marks=marks, is_cheap=True), needs)
    kept = {side: [rows[side][i] for i in own] for side, own in split.ids.items()}
    return dataclasses.replace(dataset, tasks=kept), split


def _readings(row: Row, templated: bool | None) -> list[_Prompt]:
    return [_Prompt(messages, prompt_marks(messages)) for messages in row.readings(templated)]


def _possible_marks(readings: Sequence[_Prompt]) -> set[Key]:
    marks = [prompt.marks for prompt in readings]
    return {*itertools.chain(*marks), *(as_later(both.question) for both in marks)}


def _choose_readings(readings: dict[str, list[list[_Prompt]]]) -> dict[str, list[_Prompt]]:
    """Tells a system message from its question, where a template has joined them in one turn.

    That matters where a question comes under several beginnings, which other questions have too.
    """
    pairs = {
        (prompt.system, prompt.marks.question)
        for own in itertools.chain(*readings.values())
        for prompt in own
    }
    questions_under = collections.Counter(system for system, _ in pairs)
    systems_over = collections.Counter(question for _, question in pairs)

    def recurs(prompt: _Prompt) -> bool:
        return questions_under[prompt.system] > 1 and systems_over[prompt.marks.question] > 1

    return {
        side: [next(filter(recurs, own), own[0]) for own in rows] for side, rows in readings.items()
    }


def _has_stock_questions(prompts: Sequence[_Prompt]) -> bool:
    questions: set[str] = set()
    for prompt in prompts:
        questions.add(_content(prompt.messages, with_system=False))
        if len(questions) >= _FEW_QUESTIONS and len(prompts) < _OFTEN * len(questions):
            return False
    return len({prompt.system for prompt in prompts} - {""}) > len(questions)


def _content(messages: Sequence[Message], with_system: bool) -> str:
    texts = [x["content"] for x in messages if with_system or x["role"] != "system"]
    return json.dumps([unicodedata.normalize("NFC", text).split() for text in texts])


def _named(row: Row, column: str) -> str:
    if (value := row.columns.get(column)) is None:
        hint = "" if column in row.columns else suggestion(column, row.columns)
        raise UserError(f"env.task_key: {row.where} has no {column!r}. {hint}".strip())
    return json.dumps(value, sort_keys=True, default=str)
