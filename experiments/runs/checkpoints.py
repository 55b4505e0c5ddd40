"""Orbax checkpoints, named `STAGE-STEP`. They hold plain arrays, and open on any devices."""

import contextlib
import functools
import gzip
import itertools
import logging
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from turnax.experiments.core import files, hosts
from turnax.experiments.core.errors import UserError, describe, suggestion
from turnax.experiments.core.lazy import LazyArray
from turnax.experiments.core.placement import on_host

BEST = "best"  # in place of a checkpoint's name
FORMAT_VERSION = 2
PART_BYTES = 10**9  # the most of an item that a host holds at once, unless one array is larger
_MANIFEST = "manifest.json"  # its score, its parts, and the hash of each file. Format 1 had none
_METRICS = "metrics.jsonl"

logging.getLogger("absl").setLevel(logging.CRITICAL)  # orbax narrates every save, and every error
_RECOVERY = "Restore that from a backup, or move the checkpoint away to go back to an earlier one."


class Position(NamedTuple):
    stage: str
    step: int

    def __str__(self) -> str:
        return f"{self.stage}-{self.step}"


class Checkpoints:
    """Keeps the latest, the best, and step 0 of each stage, which is its reference policy."""

    def __init__(
        self, run: Path, stages: list[str], keep_all: bool = False, kept: Collection[str] = ()
    ) -> None:
        self._folder, self._stages = run.resolve() / "checkpoints", stages
        self._keep_all, self._kept = keep_all, kept

    def positions(self) -> list[Position]:
        """Of the whole checkpoints, oldest first."""
        matches = (re.fullmatch(r"(\w+)-(\d+)", path.name) for path in self._folder.glob("*"))
        found = [Position(m[1], int(m[2])) for m in matches if m and m[1] in self._stages]
        return sorted(found, key=lambda at: (self._stages.index(at.stage), at.step))

    def find(self, name: str | None) -> Position:
        """The checkpoint of that name, or the latest."""
        by_name = {str(at): at for at in self.positions()}
        if not by_name:
            raise UserError(f"{self._folder.parent} has no checkpoint yet")
        if name == BEST:
            if best := self.best():
                return best[1]
            raise UserError(f"no checkpoint of {self._folder.parent} has a score on training tasks")
        if name is not None and name not in by_name:
            raise UserError(f"there is no checkpoint {name!r}. {suggestion(name, by_name)}")
        return by_name[name] if name else [*by_name.values()][-1]

    def best(self) -> tuple[float, Position] | None:
        """The highest score, and the latest checkpoint that has it."""
        scored = [(self._manifest(at).get("score"), at) for at in reversed(self.positions())]
        return max((x for x in scored if x[0] is not None), key=lambda x: x[0], default=None)  # type: ignore[return-value, arg-type]

    def would_be_best(self, score: float | None) -> bool:
        return score is not None and ((best := self.best()) is None or score >= best[0])

    def save(self, at: Position, score: float | None = None, **items: Any) -> None:
        """With a copy of the run's metrics so far. Nothing is deleted until all is written.

        Every host calls this, since they gather any shards together. The first one writes.
        """
        items = {name: on_host(tree) for name, tree in items.items() if jax.tree.leaves(tree)}
        if not hosts.is_primary():
            for x in jax.tree.leaves(list(items.values())):
                if isinstance(x, LazyArray):
                    x.read()
            return
        self._folder.mkdir(exist_ok=True)
        for leftover in self._folder.glob(f"*{files.PARTIAL}"):
            files.remove(leftover)
        with files.atomic(self._folder / str(at)) as partial, _quiet_after_a_failure():
            parts = {name: _write(partial / name, tree) for name, tree in items.items()}
            metrics = (self._folder.parent / _METRICS).read_bytes()
            (partial / f"{_METRICS}.gz").write_bytes(gzip.compress(metrics, compresslevel=1))
            written = sorted(path for path in partial.rglob("*") if path.is_file())
            hashes = {path.relative_to(partial).as_posix(): files.sha256(path) for path in written}
            manifest = {"format_version": FORMAT_VERSION, "score": score, "parts": parts}
            files.write_json(partial / _MANIFEST, manifest | {"sha256": hashes})
        needed = {at, *(self.best() or ())[1:]}
        for old in () if self._keep_all else self.positions():
            if old.step and old not in needed and str(old) not in self._kept:
                # Renamed first, so that none is ever half there.
                doomed = self._folder / f"{old}{files.PARTIAL}"
                files.remove((self._folder / str(old)).rename(doomed))

    def metrics(self, at: Position) -> str | None:
        """The text of `metrics.jsonl` as it was at that checkpoint, unless it is of format 1."""
        if not self._manifest(at):
            return None
        self._verify(at, f"{_METRICS}.gz")
        return gzip.decompress((self._folder / str(at) / f"{_METRICS}.gz").read_bytes()).decode()

    def read(self, at: Position, name: str, like: Any) -> Any:
        """An item as lazy arrays. `like` has its structure, and shapes for leaves.

        An empty array stands for one of any length. So does an array of bytes, which is text.
        """
        leaves, structure = jax.tree.flatten(on_host(like))
        if not leaves:
            return like
        starts = self._manifest(at).get("parts", {}).get(name, [0])
        parts = list(itertools.starmap(range, itertools.pairwise([*starts, len(leaves)])))
        for i in range(len(parts)):
            self._verify(at, _part_path(Path(name), i).name)

        @functools.lru_cache(1)
        def part(i: int) -> list[np.ndarray]:
            marks = [0 if j in parts[i] else None for j in range(len(leaves))]
            path = _part_path(self._folder / str(at) / name, i)
            arrays = jax.tree.leaves(_restore(path, jax.tree.unflatten(structure, marks)))
            pairs = zip(arrays, (leaves[j] for j in parts[i]), strict=True)
            if any(x.shape != y.shape and not _has_any_length(y) for x, y in pairs):
                raise UserError(
                    f"the checkpoint {path} has other shapes: has the environment changed?"
                )
            return list(arrays)

        def leaf(i: int, j: int) -> Any:
            like, index = leaves[j], j - parts[i].start
            if _has_any_length(like):
                return part(i)[index]
            return LazyArray(like.shape, np.dtype(like.dtype), lambda: part(i)[index])

        return jax.tree.unflatten(
            structure, [leaf(i, j) for i, own in enumerate(parts) for j in own]
        )

    def _manifest(self, at: Position) -> dict[str, Any]:
        path = self._folder / str(at) / _MANIFEST
        try:
            return files.read_versioned(path, FORMAT_VERSION) if path.exists() else {}
        except UserError as error:
            raise UserError(f"{str(error).rstrip('.')}. {_RECOVERY}") from None

    def _verify(self, at: Position, item: str) -> None:
        folder = self._folder / str(at)
        hashes = self._manifest(at).get("sha256", {})
        bad = [
            name
            for name, expected in hashes.items()
            if name.partition("/")[0] == item
            and not ((folder / name).is_file() and files.sha256(folder / name) == expected)
        ]
        if not hashes and (folder / f"{_METRICS}.gz").exists():  # format 1 had neither
            bad = [_MANIFEST]
        if bad:
            state = "damaged" if (folder / bad[0]).is_file() else "missing"
            raise UserError(
                f"cannot read the checkpoint {folder}: its file {bad[0]} is {state}. {_RECOVERY}"
            )


def _write(path: Path, tree: Any) -> list[int]:
    """Saves a run of leaves at a time, with None for the others, and gives each run's start."""
    (leaves, structure), starts, size = jax.tree.flatten(tree), [0], 0
    for j, x in enumerate(leaves):
        if size and size + x.nbytes > PART_BYTES:
            starts, size = [*starts, j], 0
        size += x.nbytes
    for i, (start, stop) in enumerate(itertools.pairwise([*starts, len(leaves)])):
        arrays = (np.asarray(x) if start <= j < stop else None for j, x in enumerate(leaves))
        _checkpointer().save(_part_path(path, i), jax.tree.unflatten(structure, arrays))
    return starts


def _restore(path: Path, item: Any) -> Any:
    args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), item)
    try:
        return _checkpointer().restore(path, item=item, restore_args=args)
    except Exception as error:  # orbax and tensorstore raise many kinds
        raise UserError(f"cannot read the checkpoint {path}: {describe(error)}") from None


def _part_path(path: Path, i: int) -> Path:
    return path.with_name(f"{path.name}.{i}") if i else path


def _has_any_length(like: Any) -> bool:
    return 0 in like.shape or like.dtype == np.uint8


@contextlib.contextmanager
def _quiet_after_a_failure() -> Iterator[None]:
    """When a save fails, each write that is still under way prints a traceback of its own.

    They come after the failure, so the filter is taken off only if there is none.
    """
    show = sys.unraisablehook

    def unless_abandoned(report: Any) -> None:
        if str(report.exc_value) != "Event loop is closed":
            show(report)

    sys.unraisablehook = unless_abandoned
    yield
    sys.unraisablehook = show


def _checkpointer() -> Any:
    host = jax.process_index()  # acts alone: by default orbax would wait for all the others
    alone = ocp.options.MultiprocessingOptions(
        primary_host=host, active_processes={host}, barrier_sync_key_prefix=f"host{host}"
    )
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
