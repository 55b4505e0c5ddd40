"""`results.json`: all that a comparison reads of its runs, small enough to commit or to send."""

import dataclasses
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field
from pydantic.dataclasses import dataclass

from turnax.envs.plain_json import plain
from turnax.experiments.config.loading import flatten, from_dict, shareable
from turnax.experiments.config.references import map_texts
from turnax.experiments.config.schema import Config
from turnax.experiments.config.validation import checked
from turnax.experiments.core import files
from turnax.experiments.core.errors import UserError
from turnax.experiments.runs.formatting import headline
from turnax.experiments.runs.metrics_log import Row
from turnax.experiments.studies.comparison.methods import (
    BUDGETS,
    MODEL_KEYS,
    Method,
    Run,
    value_text,
)
from turnax.experiments.studies.sweeps.folder import Tuning

FORMAT_VERSION = 1

_FLAGS = "alarm/reward_hacking", "train/skipped_updates"  # of which a comparison warns
_IN_EACH_EVALUATION = re.compile(
    r"eval/(sets/[^/]+/)?(success|return|return_min|(lost_|left_out_)?episodes|end/finished)"
)
_IN_THE_LAST = re.compile(
    r"eval/(sets/[^/]+/)?((random/)?(success|return)(_low|_high)?|tasks|end/.*)"
)
_INFO = "commit", "devices", "accepted_changes", "sources", "base_weights", "models"
_EVALUATION = "split", "tasks", "task_set", "by_task"


@dataclass(frozen=True)
class RunRecord:
    name: str
    seed: int
    info: dict[str, Any]
    evaluated_on: str
    rows: list[Row] = Field(min_length=1)  # each also has what had been `spent` by then
    last_evaluation: dict[str, Any] = Field(default_factory=dict)
    pass_at_k: dict[int, float] = Field(default_factory=dict)


@dataclass(frozen=True)
class MethodRecord:
    label: str
    config: dict[str, Any]
    settings: dict[str, Any]
    tuning: Tuning | None
    runs: list[RunRecord]
    by_seed: list[str] = Field(default_factory=list)  # keys that name a model for each seed


@dataclasses.dataclass(kw_only=True)
class StoredRun(Run):
    """Stands in for a run whose folder is not here."""

    method: MethodRecord
    record: RunRecord

    @functools.cached_property
    def config(self) -> Config:
        return from_dict(self.method.config | {"seed": self.record.seed})

    @functools.cached_property
    def all_rows(self) -> list[Row]:
        return self.record.rows

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return self.method.settings | dict(self.names)

    @functools.cached_property
    def info(self) -> dict[str, Any]:
        return self.record.info

    @functools.cached_property
    def evaluated_on(self) -> str:
        return self.record.evaluated_on

    @functools.cached_property
    def last_evaluation(self) -> dict[str, Any]:
        return self.record.last_evaluation

    def weights(self, key: str) -> str:
        """A model that differs from seed to seed has one name already, and must not split them."""
        return "" if key in self.method.by_seed else super().weights(key)

    def spent(self, budget: str) -> dict[int, float]:
        return {row["step"]: row["spent"][budget] for row in self.rows}

    def pass_at_k(self) -> dict[int, float]:
        return self.record.pass_at_k


def write_results(methods: Sequence[Method], metric: str, path: Path) -> None:
    records = [dataclasses.asdict(_method_record(method, metric)) for method in methods]
    content = plain({"format_version": FORMAT_VERSION, "methods": records})
    files.write_text(path, json.dumps(content, separators=(",", ":")) + "\n")


def read_results(path: Path) -> list[Run]:
    content = files.read_versioned(path, FORMAT_VERSION)
    try:
        methods: list[MethodRecord] = checked(list[MethodRecord], content.get("methods"), "methods")
        runs: list[Run] = [
            StoredRun(path / str(i) / run.name, own.label, own.tuning, method=own, record=run)
            for i, own in enumerate(methods)
            for run in own.runs
        ]
        for run in runs:
            if not run.is_finished:
                raise UserError(f"{run.path.name} has no row for its last step")
            for budget in BUDGETS:
                run.spent(budget)
    except (UserError, KeyError, TypeError) as error:
        problem = str(error).partition("\n")[0]
        raise UserError(f"{path} is not the results.json of a comparison: {problem}") from None
    return runs


def _method_record(method: Method, metric: str) -> MethodRecord:
    """The path of one seed's warm start means nothing elsewhere, so only its end is kept."""
    first = method.runs[0]
    by_seed = [key for key in MODEL_KEYS if _varies_by_seed(method, key)]
    config = shareable(first.config)
    paths = {own[key] for own in (flatten(config), method.settings) for key in by_seed}

    def shortened(text: str, _: Any) -> str:
        return value_text(text) if text in paths else text

    config, settings = (map_texts(shortened, "", x) for x in (config, method.settings))
    runs = [_run_record(run, metric) for run in method.runs]
    return MethodRecord(method.label, config, settings, method.tuning, runs, by_seed)


def _varies_by_seed(method: Method, key: str) -> bool:
    return len({Run.weights(run, key) for run in method.runs}) > 1


def _run_record(run: Run, metric: str) -> RunRecord:
    spent = {budget: run.spent(budget) for budget in BUDGETS}
    rows = []
    for row in run.rows:
        is_last = row is run.rows[-1]
        if is_last or headline(row) or metric in row or any(map(row.get, _FLAGS)):
            kept = {name: x for name, x in row.items() if _is_kept(name, metric, is_last)}
            rows.append(kept | {"spent": {name: own[row["step"]] for name, own in spent.items()}})
    evaluation = run.last_evaluation
    return RunRecord(
        name=run.path.name,
        seed=run.config.seed,
        info={key: run.info[key] for key in _INFO if key in run.info},
        evaluated_on=run.evaluated_on,
        rows=rows,
        last_evaluation={key: evaluation[key] for key in _EVALUATION if key in evaluation},
        pass_at_k=run.pass_at_k(),
    )


def _is_kept(name: str, metric: str, is_last: bool) -> bool:
    if name in ("stage", "step", metric, *_FLAGS) or _IN_EACH_EVALUATION.fullmatch(name):
        return True
    return is_last and _IN_THE_LAST.fullmatch(name) is not None
