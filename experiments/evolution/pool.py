"""Between phases, tasks that grew from failed ones take the places of others in the pool.

The pool keeps its size. Its evolved tasks lie over the original ones, by place.
"""

import collections
import contextlib
import functools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from turnax.algos.curriculum import CurriculumState, classify_tasks
from turnax.algos.trajectory import Host, Trajectory
from turnax.experiments import hosts, seeding
from turnax.experiments.config.schema import Config
from turnax.experiments.errors import USER_CODE_ERRORS, UserError, describe
from turnax.experiments.evolution.catalogue import Catalogue
from turnax.experiments.evolution.proposers import Proposal, open_proposer
from turnax.experiments.files import read_versioned, write_text
from turnax.experiments.harness.tasks import Harness
from turnax.experiments.rollout.environments import TaskEnv
from turnax.experiments.rollout.request import Start
from turnax.experiments.rollout.summary import Metrics

FORMAT_VERSION = 1
FATES = (
    "malformed",
    "held_out",
    "duplicate",
    "infeasible",
    "too_hard",
    "too_easy",
    "no_room",
    "kept",
)

_UNTRIED = dict.fromkeys(["passes", "trials", "place"])

Evolved = dict[int, Any]  # by place in the pool
# Plays a group for each place, with the task at that place replaced by the one given.
Probe = Callable[[Host, list[Any]], Trajectory]

_log = logging.getLogger(__name__)


class Evolution:
    def __init__(
        self,
        config: Config,
        setting: TaskEnv | Harness,
        max_turns: int,
        folder: Path | None,
        resources: contextlib.ExitStack,
    ) -> None:
        self._config, self._max_turns, self._folder = config, max_turns, folder
        self._band = {"low": config.curriculum.low, "high": config.curriculum.high}
        self._catalogue = catalogue = resources.enter_context(
            Catalogue(setting, config.evolution.identity, config.rollout.step_timeout)
        )
        self._original = [catalogue.task("train", i) for i in range(setting.num_tasks("train"))]
        tools = setting.tools if isinstance(setting, TaskEnv) else []
        self._propose = open_proposer(config, catalogue.mutate, tools)

    def next_phase(
        self, evolved: Evolved, pool: CurriculumState, step: int, probe: Probe
    ) -> tuple[Evolved, CurriculumState, Metrics]:
        entries = hosts.from_first(self._screened(evolved, pool, step) if hosts.is_first() else [])
        candidates = [entry for entry in entries if entry["fate"] is None]
        if candidates:
            places = np.array([entry["parent"] for entry in candidates])
            episodes = probe(places, [entry["task"] for entry in candidates])
            unused = 0, len(entries) - len(places)  # one shape, so that nothing compiles again
            passes, trials = (
                np.pad(x.reshape(len(places), -1).sum(-1, dtype=np.float32), unused)
                for x in (episodes.success & episodes.valid, episodes.valid)
            )
            probed = CurriculumState(passes, trials)  # type: ignore[arg-type]
            evolved, pool = self._admit(candidates, probed, evolved, pool)
        self._write(step, entries)
        fates = collections.Counter(entry["fate"] for entry in entries)
        if entries and not candidates:
            found = ", ".join(f"{count} {fate}" for fate, count in fates.most_common())
            error = next((f" The first error: {e['error']}" for e in entries if e["error"]), "")
            _log.warning("no proposed task was worth trying: %s.%s", found, error)
        counts: Metrics = {f"evolution/{fate}": fates[fate] for fate in FATES}
        return evolved, pool, counts | {"evolution/share": len(evolved) / len(pool.trials)}

    def _screened(self, evolved: Evolved, pool: CurriculumState, step: int) -> list[dict[str, Any]]:
        """Proposals, each with its fate if that can be known without the policy."""
        config, seed = self._config.evolution, (self._config.seed, "rl", step, "evolution")
        catalogue = self._catalogue
        tasks = [evolved.get(i, x) for i, x in enumerate(self._original)]
        kinds = classify_tasks(pool, **self._band)
        failures = np.asarray(kinds["hard"] | kinds["in_band"]) * (
            1 - np.asarray(pool.passes, float) / np.maximum(pool.trials, 1)
        )
        if not failures.any():
            return []
        rng = seeding.generator(*seed, "parents")
        places = rng.choice(len(tasks), config.proposals, p=failures / failures.sum()).tolist()
        proposals = self._earlier(step, places) or self._propose(
            [tasks[place] for place in places], seed
        )
        seen = set(map(catalogue.key, tasks))
        entries: list[dict[str, Any]] = []
        fate: str | None
        for place, (task, error) in zip(places, proposals, strict=True):
            try:
                task = None if error else catalogue.checked(task, tasks[place])
            except USER_CODE_ERRORS as problem:  # of a user's check
                task, error = None, describe(problem)
            start = Start("train", place, seeding.integer(*seed, len(entries)), step, content=task)
            if error:
                fate = "malformed"
            elif (key := catalogue.key(task)) in catalogue.held_out:
                fate = "held_out"
            elif key in seen:
                fate = "duplicate"
            else:
                seen.add(key)
                # A demonstrator that cannot solve the parent either is no judge of it.
                solves = functools.partial(catalogue.is_solved_by, config.demonstrator)
                parent, turns = start._replace(content=evolved.get(place)), self._max_turns
                fate = "infeasible" if not solves(start, turns) and solves(parent, turns) else None
            entries.append({"parent": place, "task": task, "error": error, "fate": fate} | _UNTRIED)
        self._write(step, entries)
        return entries

    def _admit(
        self,
        candidates: list[dict[str, Any]],
        probed: CurriculumState,
        evolved: Evolved,
        pool: CurriculumState,
    ) -> tuple[Evolved, CurriculumState]:
        """Gives each candidate its fate. One that is kept brings its evidence to its place."""
        kinds = {name: np.asarray(x) for name, x in classify_tasks(probed, **self._band).items()}
        evolved, passes, trials = dict(evolved), np.array(pool.passes), np.array(pool.trials)
        places = iter(self._places(evolved, pool))
        for i, entry in enumerate(candidates):
            entry["passes"], entry["trials"] = int(probed.passes[i]), int(probed.trials[i])
            if not kinds["in_band"][i]:
                missed = {"unknown": "infeasible", "hard": "too_hard", "mastered": "too_easy"}
                entry["fate"] = next(fate for kind, fate in missed.items() if kinds[kind][i])
            elif (place := next(places, None)) is None:
                entry["fate"] = "no_room"
            else:
                entry["fate"], entry["place"], evolved[place] = "kept", place, entry["task"]
                passes[place], trials[place] = probed.passes[i], probed.trials[i]
        return evolved, CurriculumState(passes, trials)  # type: ignore[arg-type]

    def _places(self, evolved: Evolved, pool: CurriculumState) -> list[int]:
        """To give up, in order: mastered tasks, evolved ones that proved too hard, and then, since
        a hard pool has neither, original ones that are too hard, up to a share of the pool.
        """
        kinds = {name: np.asarray(x) for name, x in classify_tasks(pool, **self._band).items()}
        is_evolved = np.isin(np.arange(len(pool.trials)), list(evolved))
        first, second, third = (
            np.flatnonzero(mask).tolist()
            for mask in (kinds["mastered"], kinds["hard"] & is_evolved, kinds["hard"] & ~is_evolved)
        )
        taken = (is_evolved | kinds["mastered"]).sum()
        room = int(self._config.evolution.max_share * len(is_evolved)) - taken
        return [*first, *second, *third[: max(room, 0)]]

    def _earlier(self, step: int, places: list[int]) -> list[Proposal] | None:
        """What was proposed before a resume. An endpoint would not say the same again."""
        if self._folder is None or not (path := self._folder / f"rl-{step}.json").exists():
            return None
        try:
            entries = read_versioned(path, FORMAT_VERSION)["proposals"]
            is_same = [entry["parent"] for entry in entries] == places
            return [Proposal(e["task"], e["error"]) for e in entries] if is_same else None
        except (KeyError, TypeError):
            raise UserError(
                f"{path} is damaged. Delete it, and its tasks are proposed again."
            ) from None

    def _write(self, step: int, entries: list[dict[str, Any]]) -> None:
        if self._folder and hosts.is_first():
            self._folder.mkdir(exist_ok=True)
            content = {"format_version": FORMAT_VERSION, "proposals": entries}
            write_text(self._folder / f"rl-{step}.json", json.dumps(content) + "\n")


def to_bytes(evolved: Evolved) -> Host:
    """For a checkpoint."""
    return np.frombuffer(json.dumps(sorted(evolved.items())).encode(), np.uint8)


def from_bytes(array: Host) -> Evolved:
    return dict(json.loads(array.tobytes()))
