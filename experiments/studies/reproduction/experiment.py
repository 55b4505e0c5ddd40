"""What a reproduction trains with: arms on shared seeds, after equal tuning on another seed."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from turnax.experiments.config.loading import load_config
from turnax.experiments.config.schema import Config
from turnax.experiments.core.errors import UserError
from turnax.experiments.studies.comparison.methods import Method, Run
from turnax.experiments.studies.reproduction.verdicts import spent_to_match
from turnax.experiments.studies.sweeps.folder import SweepFolder
from turnax.experiments.studies.sweeps.grid import Point
from turnax.experiments.studies.sweeps.pool import Pool
from turnax.experiments.studies.sweeps.running import train_points

Keys = Mapping[str, Any]  # dotted config keys; `extends` names the preset
PerSeed = Callable[[int], Keys]

TUNING_SEED = 1000
_TOY = {
    "sft.episodes": 64,
    "sft.batch_size": 16,
    "preference.tasks": 16,
    "preference.batch_size": 8,
    "rl.tasks": 4,
    "rl.phase_steps": 1,
    "judge.episodes": 32,
    "judge.eval_episodes": 32,
    "rl.minibatches": 1,
    "eval.tasks": 4,
    "eval.samples": 8,
}


@dataclasses.dataclass
class Experiment:
    folder: SweepFolder
    pool: Pool
    seeds: list[int]
    toy: bool  # sizes that only show that the code runs
    tuned: dict[str, Any] = dataclasses.field(default_factory=dict)  # what tuning tried and chose

    def warm_start(self, name: str, keys: Keys, *, for_tuning: bool = False) -> PerSeed:
        """Trains each seed's SFT stage once, for all arms to start from."""
        seeds = [*self.seeds, *[TUNING_SEED] * for_tuning]
        unseen = {"steps": 0, "eval.split": "train", "eval.pass_k": 0}
        arm = {"sft": lambda _: {**keys, **unseen}}
        runs = self._run(name, arm, seeds[:1] if self.toy else seeds)
        start = start_from(Method(name, runs["sft"]))
        return (lambda _: start(seeds[0])) if self.toy else start

    def train(
        self,
        name: str,
        shared: Keys,
        arms: Mapping[str, Keys],
        per_seed: Sequence[PerSeed] = (),
        tune: Mapping[str, Sequence[Keys]] | None = None,
        alike: bool = False,
    ) -> dict[str, Method]:
        """`tune` gives each arm its candidates. The best mean success on training tasks wins.

        With `alike`, all arms take the candidate that is best over them all.
        """

        def arm(*layers: Keys) -> PerSeed:
            return lambda seed: {
                key: value
                for layer in (shared, *(own(seed) for own in per_seed), *layers)
                for key, value in layer.items()
            }

        chosen: dict[str, Keys] = dict.fromkeys(arms, {})  # noqa: RUF024
        if tune and not (self.toy and self.tuned):
            if len({len(tune[label]) for label in arms}) > 1:
                raise ValueError("every arm must have as many candidates as the rest")
            tried = {label: tune[label][: 1 if self.toy else None] for label in arms}
            unseen = {"eval.split": "train", "eval.pass_k": 0}
            trials = {
                f"{label} {i}": arm(arms[label], keys, unseen)
                for label in arms
                for i, keys in enumerate(tried[label])
            }
            runs = self._run(f"{name}-tuning", trials, [TUNING_SEED])
            scores = {
                label: [mean_of(runs[f"{label} {i}"][0], "eval/success") for i in range(len(own))]
                for label, own in tried.items()
            }
            for label, own in tried.items():
                best = int(np.argmax(np.mean([*scores.values()], 0) if alike else scores[label]))
                chosen[label] = own[best]
                record = {"tried": own, "scores": scores[label], "chosen": own[best]}
                self.tuned[f"{name}: {label}"] = record
        final = {label: arm(arms[label], chosen[label]) for label in arms}
        runs = self._run(name, final, self.seeds)
        return {label: Method(label, own) for label, own in runs.items()}

    def _run(
        self, name: str, arms: Mapping[str, PerSeed], seeds: Sequence[int]
    ) -> dict[str, list[Run]]:
        points = [
            Point(_slug(f"{name}-{label}-{s}"), self._config({**keys(s), "seed": s}), label)
            for label, keys in arms.items()
            for s in seeds
        ]
        self.folder.register(points)
        left = [point for point in points if not self.folder.is_finished(point)]
        for point, error in train_points(left, self.folder, self.pool).items():
            if error:
                raise UserError(f"{point} failed: {error}. The same command goes on from there.")
        return {
            label: [Run(self.folder.run(point), label) for point in points if point.arm == label]
            for label in arms
        }

    def _config(self, keys: Keys) -> Config:
        quiet = {"checkpoint_every": 10_000, "monitor.groups": 1}
        overrides = [
            f"{k}={json.dumps(v)}" for k, v in (quiet | dict(keys)).items() if k != "extends"
        ]
        config = load_config(keys["extends"], overrides)
        if not self.toy:
            return config
        phases = 2 if config.evolution.proposals else 1
        small = _TOY | {"steps": min(config.steps, phases), "sft.steps": min(config.sft.steps, 30)}
        small |= {"eval.pass_k": min(config.eval.pass_k, 8)}
        small |= {"monitor.tasks": keys.get("monitor.tasks", 0)}  # only if the script reads it
        return load_config(keys["extends"], overrides + [f"{k}={v}" for k, v in small.items()])


def start_from(method: Method) -> PerSeed:
    """Each seed goes on from that seed's run."""
    paths = {run.config.seed: str(run.path) for run in method.runs}
    return lambda seed: {"policy": paths[seed], "sft.steps": 0}


def mean_of(run: Run, metric: str) -> float:
    """Over the steps after step 0 that have it, and 0 if none does."""
    return float(np.mean([x for step, x in run.curve(metric).items() if step] or [0]))


def means(method: Method, metric: str) -> np.ndarray:
    return np.array([mean_of(run, metric) for run in method.runs])


def firsts(method: Method, metric: str) -> np.ndarray:
    return np.array([run.curve(metric)[0] for run in method.runs])


def saving(slow: Method, fast: Method, budget: str) -> np.ndarray:
    """For each seed, how many times as much `slow` spent to reach the same success."""

    def curve(run: Run) -> tuple[np.ndarray, np.ndarray]:
        success, spent = run.curve("eval/success"), run.spent(budget)
        return np.array([spent[step] for step in success]), np.array(list(success.values()))

    pairs = zip(slow.runs, fast.runs, strict=True)
    theirs, own = np.transpose([spent_to_match([curve(a), curve(b)]) for a, b in pairs])
    return np.asarray(theirs / own)


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower())
