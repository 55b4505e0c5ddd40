"""What a policy has been trained on, which a run keeps so that nothing later calls it held out."""

import dataclasses
import zipfile
from pathlib import Path
from typing import Self

import numpy as np

from turnax.experiments.config.loading import from_dict
from turnax.experiments.config.schema import Config
from turnax.experiments.config.stored import read_stored
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.files import atomic
from turnax.experiments.data.reading import read_rows
from turnax.experiments.tasks.identity import Key, row_marks

_FILE = "trained_on.npz"
_UNSET = -1


@dataclasses.dataclass(frozen=True)
class History:
    tasks: frozenset[Key] = frozenset()  # the keys of the training tasks that were compared
    rows: frozenset[Key] = frozenset()  # the marks of the rows of data files
    # How many held-out tasks the training has kept clear of, or None if it has not begun.
    reserved: int | None = None

    def joined(self, other: Self) -> Self:
        reserved = other.reserved if self.reserved is None else self.reserved
        tasks, rows = self.tasks | other.tasks, self.rows | other.rows
        return dataclasses.replace(self, tasks=tasks, rows=rows, reserved=reserved)

    def write(self, run: Path) -> None:
        tasks, rows = (np.array(sorted(keys), np.uint64) for keys in (self.tasks, self.rows))
        reserved = _UNSET if self.reserved is None else self.reserved
        with atomic(run / _FILE) as partial, partial.open("wb") as file:
            np.savez(file, tasks=tasks, rows=rows, reserved=reserved)


def history_of(config: Config, run: Path | None = None) -> History:
    """That of a run that has begun, or else of the run that the config's policy comes from."""
    if run is not None:
        return _read(run)
    if not ((earlier := Path(config.policy.name)) / "run.json").is_file():
        return History()
    history, sources = _read(earlier), (config.task_source, _config_of(earlier).task_source)
    names = {source and Path(source.name).name for source in sources}
    return history if len(names) == 1 else dataclasses.replace(history, reserved=None)


def data_files(config: Config) -> list[str]:
    """The files whose rows the policy is trained on."""
    files = {
        "sft": [config.sft.data, config.sft.general_data],
        "preference": [config.preference.data],
    }
    return [name for stage in config.plan for name in files.get(stage, ()) if name]


def _read(run: Path) -> History:
    if not (path := run / _FILE).exists():
        return _from_config(run)
    try:
        with np.load(path) as arrays:
            tasks, rows = (frozenset(arrays[name].tolist()) for name in ("tasks", "rows"))
            reserved = int(arrays["reserved"])
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise UserError(f"{path} is damaged. Restore it from a backup.") from None
    return History(tasks, rows, None if reserved == _UNSET else reserved)


def _from_config(run: Path) -> History:
    """Formats 1 and 2 kept no record, reserved no task, and trained on every row of their files."""
    config = _config_of(run)
    paths = [path for path in map(Path, data_files(config)) if path.exists()]
    rows = (mark for path in paths for row in read_rows(path) for mark in row_marks(row.record))
    own = History(rows=frozenset(rows), reserved=0 if config.task_source else None)
    starts_from_itself = Path(config.policy.name).resolve() == run.resolve()
    return own if starts_from_itself else own.joined(history_of(config))


def _config_of(run: Path) -> Config:
    return from_dict(read_stored(run))
