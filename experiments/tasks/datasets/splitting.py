"""Which rows of a dataset are the same task, and which of them are held out."""

import dataclasses
import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from turnax.experiments.core.errors import UserError, suggestion
from turnax.experiments.tasks.datasets.dataset import PromptDataset
from turnax.experiments.tasks.datasets.rows import Row
from turnax.experiments.tasks.identity import Key, as_later, content_key, prompt_marks
from turnax.experiments.tasks.pools import Split, split_by_content, split_tasks
from turnax.experiments.tasks.splits import Needs, Pool, choose_split

# Stock questions, about whatever the system message holds, are few or are each asked often.
_FEW_QUESTIONS, _OFTEN = 20, 10


def split_dataset(path: Path, dataset: PromptDataset, needs: Needs) -> tuple[PromptDataset, Split]:
    """Gives the dataset with only the rows that are trained on or evaluated.

    A question stays on one side under any system message, which may only word it differently.
    """
    rows, options = dataset.tasks, dataset.options
    marks = {"train": [prompt_marks(row.messages) for row in rows["train"]]}
    marks["eval"] = marks["train"]
    if options.eval_tasks:
        marks["eval"] = [prompt_marks(row.messages) for row in rows["eval"]]
    # Formats 1 and 2, which kept no record of their tasks, always split by the question.
    by_system = needs.history.has_all_tasks and _has_stock_questions(rows["train"])

    def keys(side: str, ids: np.ndarray) -> list[Key]:
        if options.task_key:
            return [content_key(_named(rows[side][i], options.task_key)) for i in ids]
        return [marks[side][i].whole if by_system else marks[side][i].question for i in ids]

    if options.eval_tasks:
        ids = split_tasks(str(path), len(rows["train"]), len(rows["eval"]))
    else:
        ids = split_by_content(
            [_content(row, options.task_key, by_system) for row in rows["train"]]
        )
    if not len(ids["train"]):
        raise UserError(f"{path} needs two different tasks, so that one can be held out")
    pool = Pool(
        ids=ids,
        keys=keys,
        marks=lambda side, ids: [{*marks[side][i], as_later(marks[side][i].question)} for i in ids],
        is_cheap=True,
    )
    split = choose_split(pool, needs)
    kept = {side: [rows[side][i] for i in own] for side, own in split.ids.items()}
    return dataclasses.replace(dataset, tasks=kept), split


def _has_stock_questions(rows: Sequence[Row]) -> bool:
    questions: set[str] = set()
    for row in rows:
        questions.add(_content(row, None, with_system=False))
        if len(questions) >= _FEW_QUESTIONS and len(rows) < _OFTEN * len(questions):
            return False
    systems = {row.messages[0]["content"] for row in rows if row.messages[0]["role"] == "system"}
    return len(systems) > len(questions)


def _content(row: Row, column: str | None, with_system: bool) -> str:
    if column:
        return _named(row, column)
    texts = [x["content"] for x in row.messages if with_system or x["role"] != "system"]
    return json.dumps([unicodedata.normalize("NFC", text).split() for text in texts])


def _named(row: Row, column: str) -> str:
    if (value := row.columns.get(column)) is None:
        hint = "" if column in row.columns else suggestion(column, row.columns)
        raise UserError(f"env.task_key: {row.where} has no {column!r}. {hint}".strip())
    return json.dumps(value, sort_keys=True, default=str)
