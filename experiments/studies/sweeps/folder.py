"""A sweep's folder: `sweep.json`, a run folder for each point, and a log for each."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import filelock

from turnax.experiments.core import files
from turnax.experiments.core.errors import UserError
from turnax.experiments.runs.checkpoints import Checkpoints, Position
from turnax.experiments.runs.folder import RunFolder, check_resumable
from turnax.experiments.runs.metrics_log import first_gap, read_metrics
from turnax.experiments.studies.sweeps.grid import Point

FORMAT_VERSION = 1
_INDEX, _LOCK = "sweep.json", ".sweep.lock"


class SweepFolder:
    def __init__(self, path: Path, accept_changes: bool = False) -> None:
        self.path, self.accept_changes = files.local_path(path).resolve(), accept_changes

    def run(self, point: Point) -> Path:
        return self.path / "runs" / point.name

    def log(self, point: Point) -> Path:
        return self.path / "logs" / f"{point.name}.log"

    def arms(self) -> dict[str, str | None]:
        """Of every point that was ever asked for here, in order. Empty if this is no sweep."""
        if not (self.path / _INDEX).is_file():
            return {}
        points = files.read_versioned(self.path / _INDEX, FORMAT_VERSION).get("points")
        if not isinstance(points, dict) or not all(isinstance(p, dict) for p in points.values()):
            raise UserError(f"{self.path / _INDEX} is damaged: it lists no points")
        return {name: point.get("arm") for name, point in points.items()}

    def check_ours(self) -> None:
        with files.writing_to(self.path):
            names = {entry.name for entry in self.path.iterdir()} if self.path.exists() else set()
        if not self.arms() and (others := names - {_LOCK, _INDEX + files.PARTIAL}):
            raise UserError(
                f"{self.path} is not empty and is not a sweep (it holds {min(others)}). "
                "Choose another --out."
            )

    def is_finished(self, point: Point) -> bool:
        """It raises if the point's folder holds anything but that run."""
        run, plan = RunFolder(self.run(point)), point.config.plan
        if not run.path.exists():
            return False
        check_resumable(run, point.config, self.accept_changes)
        end = Position(*[*plan.items()][-1])
        if end not in Checkpoints(run.path, list(plan)).positions():
            return False
        with contextlib.suppress(UserError):  # resuming it restores its metrics, or says why not
            return first_gap(read_metrics(run.path), plan, end) is None
        return False

    def check_sources(self) -> None:
        """Raises if the code or data of any run here has changed, unless that is accepted."""
        for run in () if self.accept_changes else self._runs():
            run.check_sources(run.config())

    def register(self, points: Sequence[Point]) -> None:
        with files.writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.path / _LOCK):  # shards start together
                arms = self.arms() | {point.name: point.arm for point in points}
                index = {name: {"arm": arm} for name, arm in arms.items()}
                content = {"format_version": FORMAT_VERSION, "points": index}
                files.write_json(self.path / _INDEX, content)
                for run in self._runs() if self.accept_changes else ():
                    run.accept_sources(run.config())
            for name in ("runs", "logs"):
                (self.path / name).mkdir(exist_ok=True)

    def _runs(self) -> list[RunFolder]:
        runs = (RunFolder(self.path / "runs" / name) for name in self.arms())
        return [run for run in runs if (run.path / "config.yaml").exists()]
