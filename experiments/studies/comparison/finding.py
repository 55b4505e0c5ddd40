"""Finds the runs in run folders, sweeps and results files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from turnax.experiments.core.errors import UserError
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.studies.comparison.methods import Run
from turnax.experiments.studies.comparison.results_file import read_results
from turnax.experiments.studies.sweeps.folder import SweepFolder


def find_runs(places: Iterable[str | Path]) -> tuple[list[Run], list[str]]:
    """Returns the finished runs in or below these places, and the names of those that are not."""
    found: dict[Path, Run] = {}
    for place in map(Path, places):
        if not place.exists():
            raise UserError(f"{place} is not a run or a sweep: there is no such file or folder")
        runs = read_results(place) if place.is_file() else list(_runs_in(place))
        if not runs:
            raise UserError(f"{place} is not a run or a sweep, and holds none")
        for run in runs:
            found.setdefault(run.path.resolve(), run)
    finished = [run for run in found.values() if run.is_finished]
    return finished, [run.path.name for run in found.values() if not run.is_finished]


def runs_of_sweep(sweep: SweepFolder) -> Iterator[Run]:
    """Leaves out the runs of a setting in place of which a later search has chosen another."""
    tunings = sweep.tunings()
    for name, entry in sweep.entries().items():
        tuning = None if entry.method is None else tunings.get(entry.method)
        if tuning is None or tuning.chosen == entry.setting:
            yield Run(sweep.path / "runs" / name, entry.arm, tuning)


def _runs_in(folder: Path, depth: int = 3) -> Iterator[Run]:
    if RunFolder(folder).is_run:
        yield Run(folder)
    elif (sweep := SweepFolder(folder)).is_sweep:
        if not sweep.entries():
            raise UserError(f"{folder} has not finished tuning. Resume it with its command.")
        yield from runs_of_sweep(sweep)
    elif depth and folder.is_dir():
        for inner in sorted(folder.iterdir()):
            yield from _runs_in(inner, depth - 1)
