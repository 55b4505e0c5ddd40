"""Between phases, new tasks that were derived from failed ones join the pool.

An evolved task replaces the task at the same index, so the curriculum's arrays keep their shape.
"""

import collections
import dataclasses
import functools
import json
import logging
from typing import Any

import numpy as np

from turnax.algos.curriculum import CurriculumState, classify_tasks
from turnax.experiments.core import hosts, seeding
from turnax.experiments.core.errors import USER_CODE_ERRORS, UserError, describe
from turnax.experiments.core.files import read_versioned, write_text
from turnax.experiments.core.metrics import Metrics
from turnax.experiments.tasks.environments import EnvSpec
from turnax.experiments.tasks.episode import Start
from turnax.experiments.training.rl.evolution.catalog import TaskCatalog
from turnax.experiments.training.rl.evolution.proposers import Proposal, open_proposer
from turnax.experiments.training.rl.hooks import Hook, starts_phase
from turnax.experiments.training.rl.state import Evolved, RLState
from turnax.experiments.training.rl.trainer import Trainer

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


_log = logging.getLogger(__name__)


class EvolveTasks(Hook):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, context = trainer, trainer.context
        config, source = context.config, context.task_source
        self._context, self._config = context, config
        self._folder = context.folder.proposals if context.folder else None
        self._band = {"low": config.curriculum.low, "high": config.curriculum.high}
        assert source
        catalog = TaskCatalog(source, config.evolution.identity, config.rollout.step_timeout)
        self._catalog = context.enter_context(catalog)
        self._original = [catalog.task("train", i) for i in range(source.num_tasks("train"))]
        tools = source.tools if isinstance(source, EnvSpec) else []
        self._propose = open_proposer(config, catalog.mutate, tools)

    def init(self, state: RLState) -> RLState:
        return dataclasses.replace(state, evolved={})

    def before_rollout(self, state: RLState, step: int) -> tuple[RLState, Metrics]:
        if not starts_phase(self._config.rl, step):
            return state, {}
        evolved, pool = state.evolved or {}, state.curriculum
        entries = hosts.broadcast(self._screened(evolved, pool, step) if hosts.is_primary() else [])
        if to_probe := [entry for entry in entries if entry["fate"] is None]:
            indices = np.array([entry["parent"] for entry in to_probe])
            tasks = [entry["task"] for entry in to_probe]
            state, episodes = self._trainer.roll_out(state, indices, step, ["candidates"], tasks)
            episodes = self._context.score(episodes)
            unused = 0, len(entries) - len(indices)  # one shape, so that nothing compiles again
            passes, trials = (
                np.pad(x.reshape(len(indices), -1).sum(-1, dtype=np.float32), unused)
                for x in (episodes.success & episodes.valid, episodes.valid)
            )
            probed = CurriculumState(passes, trials)  # type: ignore[arg-type]
            evolved, pool = self._admit(to_probe, probed, evolved, pool)
        self._write(step, entries)
        fates = collections.Counter(entry["fate"] for entry in entries)
        if entries and not to_probe:
            found = ", ".join(f"{count} {fate}" for fate, count in fates.most_common())
            error = next((f" The first error: {e['error']}" for e in entries if e["error"]), "")
            _log.warning("no proposed task was worth trying: %s.%s", found, error)
        counts: Metrics = {f"evolution/{fate}": fates[fate] for fate in FATES}
        counts["evolution/share"] = len(evolved) / len(pool.trials)
        return dataclasses.replace(state, evolved=evolved, curriculum=pool), counts

    def _screened(self, evolved: Evolved, pool: CurriculumState, step: int) -> list[dict[str, Any]]:
        """Proposals, each with its fate if that can be known without the policy."""
        config, seed = self._config.evolution, (self._config.seed, "rl", step, "evolution")
        catalog, max_turns = self._catalog, self._context.limits.max_turns
        tasks = [evolved.get(i, x) for i, x in enumerate(self._original)]
        kinds = classify_tasks(pool, **self._band)
        failure_rates = 1 - np.asarray(pool.passes, float) / np.maximum(pool.trials, 1)
        failures = np.asarray(kinds["hard"] | kinds["in_band"]) * failure_rates
        if not failures.any():
            return []
        rng = seeding.generator(*seed, "parents")
        indices = rng.choice(len(tasks), config.proposals, p=failures / failures.sum()).tolist()
        proposals = self._earlier(step, indices) or self._propose([tasks[i] for i in indices], seed)
        seen = set(map(catalog.key, tasks))
        entries: list[dict[str, Any]] = []
        fate: str | None
        for index, (task, error) in zip(indices, proposals, strict=True):
            try:
                task = None if error else catalog.checked(task, tasks[index])
            except USER_CODE_ERRORS as problem:  # of a user's check
                task, error = None, describe(problem)
            start = Start(
                "train", index, seeding.integer(*seed, len(entries)), step, task_override=task
            )
            if error:
                fate = "malformed"
            elif (key := catalog.key(task)) in catalog.held_out:
                fate = "held_out"
            elif key in seen:
                fate = "duplicate"
            else:
                seen.add(key)
                # A demonstrator that cannot solve the parent either is no judge of it.
                solves = functools.partial(catalog.is_solved_by, config.demonstrator, max_turns)
                parent = start._replace(task_override=evolved.get(index))
                fate = "infeasible" if not solves(start) and solves(parent) else None
            entries.append({"parent": index, "task": task, "error": error, "fate": fate} | _UNTRIED)
        self._write(step, entries)
        return entries

    def _admit(
        self,
        to_probe: list[dict[str, Any]],
        probed: CurriculumState,
        evolved: Evolved,
        pool: CurriculumState,
    ) -> tuple[Evolved, CurriculumState]:
        """Gives each proposal its fate. One that is kept brings its evidence to its index."""
        kinds = {name: np.asarray(x) for name, x in classify_tasks(probed, **self._band).items()}
        evolved, passes, trials = dict(evolved), np.array(pool.passes), np.array(pool.trials)
        indices = iter(self._replaceable(evolved, pool))
        for i, entry in enumerate(to_probe):
            entry["passes"], entry["trials"] = int(probed.passes[i]), int(probed.trials[i])
            if not kinds["in_band"][i]:
                missed = {"unknown": "infeasible", "hard": "too_hard", "mastered": "too_easy"}
                entry["fate"] = next(fate for kind, fate in missed.items() if kinds[kind][i])
            elif (index := next(indices, None)) is None:
                entry["fate"] = "no_room"
            else:
                entry["fate"], entry["place"], evolved[index] = "kept", index, entry["task"]
                passes[index], trials[index] = probed.passes[i], probed.trials[i]
        return evolved, CurriculumState(passes, trials)  # type: ignore[arg-type]

    def _replaceable(self, evolved: Evolved, pool: CurriculumState) -> list[int]:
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

    def _earlier(self, step: int, indices: list[int]) -> list[Proposal] | None:
        """What was proposed before a resume. An endpoint would not say the same again."""
        if self._folder is None or not (path := self._folder / f"rl-{step}.json").exists():
            return None
        try:
            entries = read_versioned(path, FORMAT_VERSION)["proposals"]
            is_same = [entry["parent"] for entry in entries] == indices
            return [Proposal(e["task"], e["error"]) for e in entries] if is_same else None
        except (KeyError, TypeError):
            raise UserError(
                f"{path} is damaged. Delete it, and its tasks are proposed again."
            ) from None

    def _write(self, step: int, entries: list[dict[str, Any]]) -> None:
        if self._folder and hosts.is_primary():
            self._folder.mkdir(exist_ok=True)
            content = {"format_version": FORMAT_VERSION, "proposals": entries}
            write_text(self._folder / f"rl-{step}.json", json.dumps(content) + "\n")
