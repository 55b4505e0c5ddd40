"""`metrics.jsonl`."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from turnax.experiments.config.schema import Config
from turnax.experiments.errors import UserError
from turnax.experiments.files import open_text, write_text
from turnax.experiments.runs.checkpoints import Position
from turnax.experiments.runs.trackers import open_trackers

Row = dict[str, Any]


def read_metrics(run: str | Path) -> list[Row]:
    """The rows of a run's `metrics.jsonl`. A last line that is still being written is left out."""
    path, rows = Path(run) / "metrics.jsonl", []
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                if not line.endswith("\n"):
                    break
                row = None
            if not (isinstance(row, dict) and "stage" in row and isinstance(row.get("step"), int)):
                raise UserError(f"{path}, line {number}: not an object with a stage and a step")
            rows.append(row)
    return rows


def series(rows: Iterable[Row], name: str) -> tuple[list[int], list[float]]:
    """The steps at which a metric has a value, and those values."""
    logged = [row for row in rows if isinstance(row.get(name), int | float)]
    return [row["step"] for row in logged], [row[name] for row in logged]


@contextlib.contextmanager
def open_log(
    run: Path, config: Config, resumed: Position | None
) -> Iterator[Callable[[Row], None]]:
    """Yields a function that logs a row. Rows after the checkpoint go: they will be run again."""
    path, stages = run / "metrics.jsonl", list(config.plan)
    kept = []
    if resumed and path.exists():
        earlier = stages[: stages.index(resumed.stage)]
        kept = [
            row
            for row in read_metrics(run)
            if row["stage"] in earlier
            or (row["stage"] == resumed.stage and row["step"] <= resumed.step)
        ]
    write_text(path, "".join(json.dumps(row) + "\n" for row in kept))
    with path.open("a", encoding="utf-8") as file, open_trackers(run, config) as send:

        def log(row: Row) -> None:
            row = {
                k: None if isinstance(v, float) and not math.isfinite(v) else v
                for k, v in row.items()
            }
            file.write(json.dumps(row) + "\n")
            file.flush()
            os.fsync(file.fileno())  # before the checkpoint that vouches for it
            send(row)

        yield log
