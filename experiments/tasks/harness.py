"""A harness as a run sees it: who plays, and on which tasks."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

from turnax.experiments.config.loading import with_addresses
from turnax.experiments.config.schema import HarnessConfig
from turnax.experiments.core.addresses import checked_url
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.redaction import secrets_in
from turnax.experiments.data.json_rows import json_rows
from turnax.experiments.tasks.pools import HELD_OUT, split_tasks, without_overlap


@dataclasses.dataclass(frozen=True)
class Harness:
    config: HarnessConfig
    tasks: dict[str, list[Any]]  # by split
    held_out: str = HELD_OUT  # what the `eval` split is, for whoever reports on it

    @property
    def secrets(self) -> list[str]:
        return secrets_in(self.config.command)

    def num_tasks(self, split: str) -> int:
        return len(self.tasks[split])


def open_harness(config: HarnessConfig) -> Harness:
    config = with_addresses(config)
    if config.command and not shutil.which(config.command[0]):
        raise UserError(f"harness.command: there is no program {config.command[0]!r} to run")
    for key in ("url", "public_url"):
        if url := getattr(config, key):
            checked_url(url, f"harness.{key}")
    own = _read(config.tasks)
    apart = _read(config.eval_tasks) if config.eval_tasks else None
    files = {"train": own, "eval": apart or own}
    ids, held_out = without_overlap(
        split_tasks(config.tasks, len(own), len(apart) if apart else None),
        lambda split, i: json.dumps(files[split][i], sort_keys=True),
    )
    tasks = {split: [files[split][i] for i in ids[split]] for split in ids}
    return Harness(config, tasks, held_out)


def _read(name: str) -> list[Any]:
    tasks = []
    for line, task in json_rows(Path(name)):
        try:
            json.dumps(task, allow_nan=False)
        except ValueError:
            raise UserError(f"{name}, line {line}: JSON has no NaN or infinity") from None
        tasks.append(task)
    if not tasks:
        raise UserError(f"{name} has no tasks")
    return tasks
