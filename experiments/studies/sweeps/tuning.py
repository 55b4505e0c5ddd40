"""Tunes each method apart, with equal trials, on training tasks and on seeds of its own.

It goes in rounds. Each round gives every method as many new settings as the one that needs most.
The trials are a sweep of their own in `DIR/tuning`, so they resume, and stay out of the results.
"""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

import numpy as np

from turnax.experiments.config.loading import flatten, to_dict
from turnax.experiments.config.schema import Config, StageName
from turnax.experiments.core import buckets
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.integrations import is_dataset
from turnax.experiments.core.redaction import masked
from turnax.experiments.runs import scores
from turnax.experiments.runs.formatting import RETURN, SUCCESS
from turnax.experiments.runs.metrics_log import Row, of_last_stage, read_metrics
from turnax.experiments.studies.sweeps import jobs
from turnax.experiments.studies.sweeps.folder import SweepFolder, Tuning
from turnax.experiments.studies.sweeps.points import MethodSpec, Point, joined
from turnax.experiments.studies.sweeps.pool import Pool
from turnax.experiments.studies.sweeps.search import (
    Search,
    Setting,
    Trial,
    first_settings,
    is_number,
)

DEFAULT_BUDGET, DEFAULT_SEEDS = 12, 3
_FIRST_SEED = 1_000_000
_NEVER_TUNED = "seed", "steps", "eval", "monitor", "checklist", "gate"
_STAGES = get_args(StageName)
_log = logging.getLogger(__name__)


class Tuned(NamedTuple):
    settings: dict[str, Setting]  # by method. One whose trials all failed has none
    errors: dict[str, str]  # by trial


def tuning_seeds(count: int) -> list[int]:
    return list(range(_FIRST_SEED, _FIRST_SEED + count))


def check_tunable(method: MethodSpec, budget: int) -> MethodSpec:
    """Gives it with floats for the keys that take them, so that `[1, 2]` can lead to 0.5."""
    if not method.tune:
        return method
    if (count := len(settings := first_settings(method.tune, budget))) > budget:
        raise UserError(f"tune lists at least {count} settings, and tune_budget is {budget}")
    config = method.config(_FIRST_SEED, settings[-1])
    if config.task_source is None:
        raise UserError("tune needs an env or a harness, on whose training tasks it scores")
    if config.env and is_dataset(config.env.name) and not config.env.options.get("success"):
        _refuse_own_rewards(method)  # of any other environment, only its episodes can tell
    grid, values = dict(method.tune), flatten(to_dict(config))
    for key, own in grid.items():
        if (section := key.partition(".")[0]) in _NEVER_TUNED:
            raise UserError(f"{key} cannot be tuned, since all methods must be measured alike")
        if any(masked(x, (key,)) != x for x in own):
            raise UserError(f"{key} is taken for a secret, which tuning would store")
        if section in _STAGES and section not in config.plan and key != f"{section}.steps":
            raise UserError(
                f"{key} cannot tune {config.algo.name}, which has no {section} stage. "
                "Put it in `arms`, with a `tune` of its own."
            )
        if isinstance(values.get(key), float):
            grid[key] = [float(x) if is_number(x) else x for x in own]
    return method._replace(tune=grid)


@dataclasses.dataclass
class Tuner:
    folder: SweepFolder
    pool: Pool
    seeds: Sequence[int]
    budget: int
    shard: tuple[int, int] = (0, 1)
    _is_allowed: dict[str, bool] = dataclasses.field(default_factory=dict)  # by trial

    def tune(self, methods: Sequence[MethodSpec]) -> Tuned:
        """Runs or resumes the trials, and records the outcome in the sweep's folder."""
        if not (by_name := {method.name: method for method in methods if method.tune}):
            return Tuned({}, {})
        todo = {name: first_settings(m.tune, self.budget) for name, m in by_name.items()}
        tried: dict[str, list[Setting]] = {name: [] for name in by_name}
        searches: dict[str, Search] = {}
        errors: dict[str, str] = {}
        while any(todo.values()):
            errors |= self._train([(by_name[name], x) for name in todo for x in todo[name]])
            for name, settings in todo.items():
                tried[name] += settings
                searches[name] = self._scored(by_name[name], tried[name], errors)
            todo = next_round(searches, self.budget)
        results = {name: self._outcome(own) for name, own in searches.items() if own.best.scores}
        self.folder.record_tuning(results)
        for name, result in results.items():
            _log.info("chose %s, of %d", joined(name, result.chosen), len(result.trials))
        return Tuned({name: result.chosen for name, result in results.items()}, errors)

    def _points(self, method: MethodSpec, setting: Setting) -> list[Point]:
        points = (method.point(seed, setting) for seed in self.seeds)
        return [point._replace(config=self._for_trial(point.config)) for point in points]

    def _for_trial(self, config: Config) -> Config:
        group = f"{config.wandb.group or self.folder.path.name}-tuning"
        return dataclasses.replace(
            config,
            eval=dataclasses.replace(config.eval, split="train", pass_k=0),
            monitor=dataclasses.replace(config.monitor, tasks=0),
            wandb=dataclasses.replace(config.wandb, group=group),
        )

    def _allows(self, method: MethodSpec, setting: Setting) -> bool:
        name, folder = method.folder_name(None, setting), self.folder.trials
        if name not in self._is_allowed:
            try:
                point = self._points(method, setting)[0]
            except UserError:
                self._is_allowed[name] = False
            else:
                has_run = folder.is_finished(point)
                self._is_allowed[name] = has_run or jobs.would_start(point, folder, self.pool)
        return self._is_allowed[name]

    def _train(self, trials: Sequence[tuple[MethodSpec, Setting]]) -> dict[str, str]:
        """Every shard needs every score. So after its share, it takes or waits for the rest."""
        folder, (index, shards) = self.folder.trials, self.shard
        points = [point for trial in trials for point in self._points(*trial)]
        own = points[index % shards :: shards]
        others = [point for point in reversed(points) if point not in own]
        left = jobs.unfinished(own + others, folder)
        if left and shards > 1 and buckets.is_copy(folder.path):
            raise UserError(
                "shards cannot share their tuning through a bucket. Use a shared folder, or run "
                "without --shard until the tuning has finished."
            )
        self.folder.register([])
        folder.register(points)
        if left:
            names, earlier = {method.name for method, _ in trials}, self.folder.tunings()
            self.folder.record_tuning(
                {x: dataclasses.replace(earlier[x], is_current=False) for x in names & {*earlier}}
            )
            _log.info("tuning: %d settings, with %d runs to go", len(trials), len(left))
        return {name: x for name, x in jobs.train(points, folder, self.pool).items() if x}

    def _trial(
        self, method: MethodSpec, setting: Setting, metric: str, errors: dict[str, str]
    ) -> Trial:
        """A setting with a run that failed gets no score, and so ranks last."""
        points = self._points(method, setting)
        curves = []
        has_collapsed = False
        for point in (point for point in points if point.name not in errors):
            rows = of_last_stage(self._rows(point), point.config.plan)
            has_collapsed |= stays_collapsed(rows)
            if rows[-1]["step"] in (curve := scores.curve(rows, metric)):
                curves.append(curve)
            else:
                errors[point.name] = "its last evaluation gave no score"
        curves = curves if len(curves) == len(points) else []
        starts = [curve[0] for curve in curves] if all(0 in curve for curve in curves) else []
        return Trial(setting, list(map(_score, curves)), starts, has_collapsed)

    def _scored(
        self, method: MethodSpec, settings: Sequence[Setting], errors: dict[str, str]
    ) -> Search:
        """All of a method's settings are scored by one metric, whichever of them show verdicts."""
        points = [point for setting in settings for point in self._points(method, setting)]
        rows = (row for point in points if point.name not in errors for row in self._rows(point))
        metric = scores.choosing_metric(rows)
        if metric == RETURN:
            _refuse_own_rewards(method)
        trials = [self._trial(method, setting, metric, errors) for setting in settings]
        return Search(
            method.tune, trials, functools.partial(self._allows, method), metric == SUCCESS
        )

    def _rows(self, point: Point) -> list[Row]:
        return read_metrics(self.folder.trials.run(point))

    def _outcome(self, search: Search) -> Tuning:
        return Tuning(
            metric=SUCCESS if search.are_shares else RETURN,
            seeds=list(self.seeds),
            trials=[(trial.setting, trial.scores) for trial in search.trials],
            collapsed=[trial.setting for trial in search.trials if trial.has_collapsed],
            chosen=search.best.setting,
            edges=search.edges(),
            learns=search.learns or not search.best.starts,
        )


def next_round(searches: Mapping[str, Search], budget: int) -> dict[str, list[Setting]]:
    needed = max(len(search.trials) + len(search.wanted()) for search in searches.values())
    return {
        name: search.proposals(min(needed, budget) - len(search.trials))
        for name, search in searches.items()
    }


def _refuse_own_rewards(method: MethodSpec) -> None:
    for key in filter(scores.may_change_reward, method.tune):
        raise UserError(
            f"{key} cannot be tuned without a verdict on success: each setting would be scored by "
            "a reward of its own. Give the environment a verifier, such as env.success."
        )


def stays_collapsed(rows: Sequence[Row]) -> bool:
    """Tells whether a run's collapse alarm is on in the part of the run that is scored."""
    return any(_second_half({row["step"]: row.get("alarm/collapse") or 0 for row in rows}))


def _score(curve: Mapping[int, float]) -> float:
    """The mean over the second half, which is steadier than the last evaluation alone."""
    return float(np.mean(_second_half(curve)))


def _second_half(curve: Mapping[int, float]) -> list[float]:
    """A trial is judged by these values alone, so an early dip that it recovers from is no harm."""
    last = max(curve, default=0)
    return [x for step, x in curve.items() if 2 * step > last or step == last]
