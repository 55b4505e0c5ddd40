"""Runs, the methods that they are seeds of, and the keys that tell methods apart."""

import dataclasses
import functools
import json
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from turnax.experiments.config.schema import TINY, Config
from turnax.experiments.core.plugins import is_plugin
from turnax.experiments.runs import evaluations, scores
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.runs.formatting import RETURN, SUCCESS, headline, set_labels
from turnax.experiments.runs.metrics_log import Row, of_last_stage, read_metrics
from turnax.experiments.studies.sweeps.folder import Tuning

# What a curve can be drawn against, with the axis's label.
BUDGETS = {
    "steps": "steps",
    "rollouts": "rollouts, with probes",
    "tokens": "sampled tokens",
    "time": "training seconds",
}
BUDGET_COLUMNS = {name: name.replace("time", "seconds") for name in BUDGETS}
# The keys that may name a model or another run, with what a label calls one that varies by seed.
MODEL_KEYS = {
    "policy.name": "warm start",
    "sft.teacher": "teacher",
    "rl.teacher": "teacher",
    "rl.judge.name": "judge",
}
_TOTALS = {"rollouts": "rollout/episodes", "tokens": "rollout/sampled_tokens"}
_IDLE_KEYS = (
    "seed",
    "checkpoint_every",
    "keep_checkpoints",
    "rollout.step_timeout",
    "monitor.",
    "eval.random",
    "harness.port",
    "harness.record",
    "checklist.",
    "gate.",
    "endpoint.",
    "wandb.",
    "mlflow.",
)
_NAMES = "env.name", "algo.name", "policy.name"  # the keys that a label prefers


@dataclasses.dataclass
class Run:
    path: Path
    arm: str | None = None
    tuning: Tuning | None = None  # that chose its setting
    # For keys that name a file or a model: one name for each content, in place of the path.
    names: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def config(self) -> Config:
        return RunFolder(self.path).config()

    @functools.cached_property
    def all_rows(self) -> list[Row]:
        return read_metrics(self.path) if (self.path / "metrics.jsonl").exists() else []

    @functools.cached_property
    def rows(self) -> list[Row]:
        """Of its last stage."""
        return of_last_stage(self.all_rows, self.config.plan)

    @property
    def is_finished(self) -> bool:
        if not (self.all_rows and self.rows):
            return False
        return bool(self.rows[-1]["step"] == list(self.config.plan.values())[-1])

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """All that could change its result, but for its seed."""
        flat = RunFolder(self.path).settings()
        settings = {key: value for key, value in flat.items() if not key.startswith(_IDLE_KEYS)}
        return settings | dict(self.names)

    @functools.cached_property
    def info(self) -> dict[str, Any]:
        return RunFolder(self.path).info()

    @functools.cached_property
    def evaluated_on(self) -> str:
        return RunFolder(self.path).evaluated_on()

    @functools.cached_property
    def sources(self) -> dict[str, str]:
        """The hashes of the user's files."""
        return dict(self.info.get("sources", {}))

    @functools.cached_property
    def last_evaluation(self) -> dict[str, Any]:
        """The result that training kept, if it is of the last step."""
        path, last = self.path / "eval" / f"{evaluations.DURING_TRAINING}.json", self.rows[-1]
        stored = evaluations.read(path) if path.exists() else {}
        return stored if stored.get("policy") == f"{last['stage']}-{last['step']}" else {}

    def weights(self, key: str) -> str:
        """Returns what stands for the weights that the key named, or nothing if it named none."""
        if self.settings.get(key) in (None, TINY):
            return ""
        stored = {"policy.name": self.info.get("base_weights")} | self.info.get("models", {})
        return str(stored.get(key) or self.settings[key])

    def curve(self, metric: str) -> dict[int, float]:
        return scores.curve(self.rows, metric)

    def lost_episodes(self) -> int:
        """In its last evaluation. Format 1 logged only their share."""
        last = next(filter(headline, reversed(self.rows)), {})
        share, kept = last.get("eval/end/env_error") or 0, last.get("eval/tasks", 0)
        estimate = round(share / (1 - share) * kept * self.config.eval.samples)
        return int(last.get("eval/lost_episodes", estimate))

    def has_final(self, metric: str) -> bool:
        """An earlier evaluation's score cannot stand in for that of the last."""
        steps = self.curve(metric)
        return self.rows[-1]["step"] in steps if metric in (SUCCESS, RETURN) else bool(steps)

    def final(self, metric: str) -> float:
        return [*self.curve(metric).values()][-1]

    def curve_mean(self, metric: str) -> float:
        return float(np.mean([*self.curve(metric).values()]))

    def spent(self, budget: str) -> dict[int, float]:
        """By each step. The first also starts things up, so it takes the median of the rest."""
        steps = [row["step"] for row in self.rows]
        if budget == "time":
            whole, compiling = self.curve("time/step"), self.curve("time/compile")
            seconds = [whole[step] - compiling.get(step, 0) for step in whole]
            seconds[:1] = [statistics.median(seconds[1:])] if seconds[1:] else seconds
            sums = np.cumsum(seconds) + self.curve("time/setup").get(1, 0)
            totals = dict(zip(whole, sums.tolist(), strict=True))
        elif budget == "steps":
            totals = dict(zip(steps, steps, strict=True))
        else:
            totals = self.curve(_TOTALS[budget])
        return {step: totals.get(step, 0) for step in steps}

    def pass_at_k(self) -> dict[int, float]:
        """From its last evaluation, or else from `turnax eval` of its last checkpoint."""
        last = self.rows[-1]
        found = {name.removeprefix("eval/"): x for name, x in last.items() if "pass@" in name}
        for result in () if found else map(evaluations.read, evaluations.paths(self.path)):
            is_last = result.get("policy") == f"{last['stage']}-{last['step']}"
            if is_last and not result.get("overrides"):
                own = result["checklist"].get("success", {})
                found |= {name: e["value"] for name, e in own.items() if e["value"] is not None}
        return {
            int(name[5:]): x
            for name, x in found.items()
            if name.startswith("pass@") and x is not None
        }


@dataclasses.dataclass(frozen=True)
class Method:
    label: str
    runs: list[Run]

    @property
    def algorithm(self) -> str:
        return self.runs[0].config.algo.name

    @property
    def kind(self) -> str:
        """Names its algorithm, which is another one if a user's function replaces a part."""
        algo = self.runs[0].config.algo
        own_parts = [x for x in (algo.advantage, algo.loss) if x and is_plugin(x)]
        return " ".join([self.algorithm, *own_parts])

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @property
    def seeds(self) -> list[int]:
        return [run.config.seed for run in self.runs]

    @property
    def tuning(self) -> Tuning | None:
        return self.runs[0].tuning

    @property
    def reward_settings(self) -> dict[str, Any]:
        """Its settings and files that may change what an episode is paid."""
        every = self.settings | self.runs[0].sources
        return {key: value for key, value in every.items() if scores.may_change_reward(key)}

    @property
    def task_settings(self) -> dict[str, Any]:
        """Its settings that may change what any one player scores in an evaluation."""
        starts = "env.", "eval.sets.", "eval.split", "eval.tasks", "rollout.max_turns"
        return {key: value for key, value in self.settings.items() if key.startswith(starts)}

    @property
    def task_sets(self) -> set[tuple[Any, ...]]:
        """Stands for the tasks that its runs were evaluated on."""
        results = (run.last_evaluation for run in self.runs)
        return {tuple(map(result.get, ("split", "tasks", "task_set"))) for result in results}

    def final_share(self, metric: str) -> float:
        return float(np.mean([run.rows[-1].get(metric) or 0 for run in self.runs]))

    def curves(self, metric: str) -> tuple[list[int], np.ndarray]:
        """The steps at which every run has the metric, and its values, `[runs, steps]`."""
        curves = [run.curve(metric) for run in self.runs]
        steps = [step for step in curves[0] if all(step in curve for curve in curves)]
        return steps, np.array([[curve[step] for step in steps] for curve in curves])

    def pass_at_k(self) -> tuple[list[int], np.ndarray]:
        """The k that every run has, and the values, `[runs, ks]`."""
        found = [run.pass_at_k() for run in self.runs]
        ks = sorted(k for k in found[0] if all(k in own for own in found))
        return ks, np.array([[own[k] for k in ks] for own in found])

    def finals(self, metric: str) -> np.ndarray:
        return np.array([run.final(metric) for run in self.runs])

    def spent(self, budget: str, steps: Sequence[int]) -> np.ndarray:
        """The mean over its runs."""
        totals = [run.spent(budget) for run in self.runs]
        return np.asarray(np.mean([[own[step] for step in steps] for own in totals], axis=0))

    def total(self, budget: str) -> float:
        return float(self.spent(budget, [self.runs[0].rows[-1]["step"]])[0])


def set_metrics(methods: Sequence[Method]) -> dict[str, str]:
    """Finds the metric of each evaluation set, and each member of a mixture, that any run has."""
    lasts = [run.rows[-1] for method in methods for run in method.runs]
    metrics = {}
    for label in set_labels(lasts):
        success = f"eval/sets/{label}/success"
        has_verdicts = any(success in row for row in lasts)
        metrics[label] = success if has_verdicts else f"eval/sets/{label}/return"
    return metrics


def random_play(methods: Sequence[Method], metric: str) -> tuple[float, ...] | None:
    """Returns its score and its interval, unless the methods were evaluated on unlike tasks."""
    if any(method.task_settings != methods[0].task_settings for method in methods):
        return None
    return scores.random_play_scores((run.rows for x in methods for run in x.runs), metric)


def is_reward(metric: str) -> bool:
    return re.search(r"/(return|reward)\b", metric) is not None


def decodings(methods: Sequence[Method], text: Callable[[float], str]) -> str:
    temperatures = {run.config.eval_temperature for method in methods for run in method.runs}
    return " or ".join(map(text, sorted(temperatures)))


def is_success(metric: str) -> bool:
    """Tells whether it is the success rate of the evaluation, or of one of its sets."""
    return re.fullmatch(r"eval/(sets/[^/]+/)?success", metric) is not None


def is_share(metric: str) -> bool:
    return re.search(r"success$|/pass@|/end/|_groups$|_frac$|^curriculum/", metric) is not None


def tuned_keys(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(key for run in runs if run.tuning for key in run.tuning.chosen))


def varying_keys(runs: Sequence[Run]) -> list[str]:
    """Tuned ones come last, so that a label names what was swept."""
    tuned = tuple(tuned_keys(runs))
    every = list(dict.fromkeys([*_NAMES, *(key for run in runs for key in run.settings)]))
    every.sort(key=lambda key: key.startswith(tuned))
    return [key for key in every if len({repr(run.settings.get(key)) for run in runs}) > 1]


def telling_keys(runs: Sequence[Run]) -> list[str]:
    """Those that tell runs apart which their arms, and the keys before, do not."""
    keys: list[str] = []
    marks: list[tuple[str, ...]] = [(run.arm or "",) for run in runs]
    for key in varying_keys(runs):
        finer = [
            (*mark, repr(run.settings.get(key))) for mark, run in zip(marks, runs, strict=True)
        ]
        if len(set(finer)) > len(set(marks)):
            keys, marks = [*keys, key], finer
    return keys


def shown(key: str, value: Any) -> str:
    return value_text(value) if key in _NAMES else f"{key}={value_text(value)}"


def value_text(value: Any) -> str:
    if isinstance(value, str):
        return "/".join(Path(value).parts[-2:]) if Path(value).is_absolute() else value
    return f"{value:g}" if isinstance(value, float) else json.dumps(value)


def leads_by_seed(methods: Sequence[Method], metric: str) -> list[np.ndarray]:
    """Computes how far each run ends above the first method's on its seed, which all must share.

    What a seed gives every method alike, such as a good warm start, then drops out.
    """
    by_seed = [method.finals(metric)[np.argsort(method.seeds)] for method in methods]
    return [own - by_seed[0] for own in by_seed]
