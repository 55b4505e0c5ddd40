"""The one training loop. A run is a list of stages, and can resume in the middle of any."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from turnax.algos.update import TrainState
from turnax.experiments.config.advice import pointless_choices
from turnax.experiments.config.loading import flatten, storable
from turnax.experiments.config.schema import Config
from turnax.experiments.core import hosts
from turnax.experiments.core.compilation_cache import compile_alike_on_cpu_hosts
from turnax.experiments.core.devices import choose_devices, replicate
from turnax.experiments.core.files import local_path, naming_disk_errors
from turnax.experiments.core.metrics import Metrics
from turnax.experiments.evaluation.checklist.gate import gated_areas
from turnax.experiments.evaluation.metrics import success_by_task
from turnax.experiments.models.weights import fingerprint
from turnax.experiments.runs import policies
from turnax.experiments.runs.alarms import training_success
from turnax.experiments.runs.checkpoints import Checkpoints, Position
from turnax.experiments.runs.folder import RunFolder, kept_checkpoints, lock_run, new_info
from turnax.experiments.runs.learning_curve import plot_learning_curve
from turnax.experiments.runs.metrics_log import Row, open_log, read_metrics, rows_up_to
from turnax.experiments.tasks.environments import EnvSpec
from turnax.experiments.tasks.sources import TaskSource, evaluated_on, open_environment
from turnax.experiments.training import monitor
from turnax.experiments.training.context import TrainContext
from turnax.experiments.training.judge.stage import JudgeStage
from turnax.experiments.training.preference import PreferenceStage
from turnax.experiments.training.rl.step import RLStage
from turnax.experiments.training.run_logger import RunLogger
from turnax.experiments.training.sft import SFTStage, read_files
from turnax.experiments.training.stage import Stage, StageState, copy_weights, fresh_optimizer_state

STAGES: dict[str, Callable[[TrainContext], Stage[Any]]] = {
    "sft": SFTStage,
    "preference": PreferenceStage,
    "rl": RLStage,
    "judge": JudgeStage,
}
_log = logging.getLogger(__name__)
_SHOWN = (
    "train/loss",
    "preference/accuracy",
    "rollout/reward/mean",
    "eval/success",
    "judge/accuracy",
)


def train(
    config: Config, out: str | Path, *, progress: bool = True, accept_changes: bool = False
) -> list[Row]:
    """Trains, or resumes the same run in `out`. Returns the rows of its `metrics.jsonl`.

    A resume is refused if the user's code or data has changed, unless `accept_changes` is set.
    After `jax.distributed.initialize`, every host calls this with the same arguments.
    """
    advice = "Its checkpoints are intact. Free some space, and the same command resumes."
    with hosts.failing_together(), naming_disk_errors(out, advice), contextlib.ExitStack() as stack:
        devices, writes = choose_devices(config.devices), hosts.is_primary()
        compile_alike_on_cpu_hosts()
        settings = flatten(storable(config, by_variable=False))
        hosts.check_same(settings | {"the number of devices": len(devices)})
        for warning in pointless_choices(config) if writes else ():
            _log.warning("warning: %s", warning)
        gated_areas(config)  # a misspelt measure fails now, and not after the training
        folder = RunFolder(local_path(out).resolve())
        if writes:
            stack.enter_context(lock_run(local_path(out), config, accept_changes))
        resumed = next(reversed(Checkpoints(folder.path, list(config.plan)).positions()), None)
        hosts.check_same({"the latest checkpoint": resumed}, "They must share the --out folder.")
        kept = kept_checkpoints(folder, config) if resumed else []
        checkpoints = Checkpoints(folder.path, list(config.plan), config.keep_checkpoints, kept)
        earlier = []
        if writes and resumed:
            earlier = rows_up_to(folder.path, config.plan, checkpoints, resumed, accept_changes)
        source = _trainable_source(config)
        if resumed:
            (model, variables), info = policies.trained_policy(folder), folder.info()
        else:
            model, variables = policies.load_policy(config, source)
            info = new_info(devices, fingerprint(variables))
        hosts.check_same({"the fingerprint of the weights": fingerprint(variables)})
        state = replicate(TrainState(*policies.split_weights(variables), None), devices)
        del variables

        context = stack.enter_context(TrainContext(config, model, source, devices, folder))
        stages = {name: STAGES[name](context) for name in _unfinished(config, resumed)}
        hosts.check_same({"their arithmetic": context.model.arch.compute})
        logger = None
        if writes:  # only now that everything has been checked
            info |= {"evaluated_on": evaluated_on(config, source)} if source else {}
            folder.describe(config, info | {"kept_checkpoints": kept}, None if resumed else model)
            if not resumed:
                policies.keep_base(folder, config, state.frozen)
            log = stack.enter_context(open_log(folder.path, config, earlier))
            logger = RunLogger(folder, config, model.chat, log)
        stack.enter_context(logging_redirect_tqdm())
        quiet = not (progress and writes)
        loop = _Loop(context, checkpoints, logger, quiet, StageState(train=state))
        del state
        for name in list(stages):
            loop.run(name, stages.pop(name), resumed if resumed and resumed.stage == name else None)

        rows = []
        if writes:
            rows = read_metrics(folder.path)
            plot_learning_curve(rows, folder.path / "learning_curve.png")
        return hosts.broadcast(rows)


def check(config: Config) -> list[str]:
    """Raises what `train` would before any episode, and gives its warnings."""
    gated_areas(config)
    devices, source = choose_devices(config.devices), _trainable_source(config)
    model = policies.load_policy(config, source)[0]
    with TrainContext(config, model, source, devices) as context:
        for name in config.plan:
            (read_files if name == "sft" else STAGES[name])(context)  # SFT would run its episodes
    return list(pointless_choices(config))


def _trainable_source(config: Config) -> TaskSource | None:
    source = open_environment(config)
    if isinstance(source, EnvSpec) and any(config.plan.values()):
        source.check_trainable()
    return source


def _unfinished(config: Config, resumed: Position | None) -> list[str]:
    names = list(config.plan)
    if resumed is None:
        return names
    return names[names.index(resumed.stage) + (resumed.step == config.plan[resumed.stage]) :]


@dataclasses.dataclass
class _Loop:
    context: TrainContext
    checkpoints: Checkpoints
    logger: RunLogger | None  # on the first host
    quiet: bool
    state: StageState

    def run(self, name: str, stage: Stage[Any], resumed: Position | None) -> None:
        config, steps = self.context.config, self.context.config.plan[name]
        setup = self._start(name, stage, resumed)
        baseline = np.full(1, np.nan)  # each evaluated task's success at step 0, once it is known
        if resumed:
            like = self.state.arrays(), np.zeros(0)
            arrays, baseline = self.checkpoints.read(resumed, "memory", like)
            self.state = self.state.restored(arrays, name)

        first = resumed.step + 1 if resumed else 0
        shown: Metrics = {}
        with tqdm(desc=name, total=steps, initial=max(first - 1, 0), disable=self.quiet) as bar:
            for step in range(first, steps + 1):
                hosts.barrier()
                at, started = Position(name, step), time.perf_counter()
                metrics: Metrics = {}
                if step:
                    self.state, metrics = stage.step(self.state, step)
                    metrics["time/step"] = time.perf_counter() - started
                    metrics |= {"time/setup": setup} if step == 1 else {}
                if monitor.is_due(self.context, name, step):
                    weights, before = self.state.train.variables, baseline if step else None
                    evaluator, measured = monitor.evaluate_step(self.context, weights, at, before)
                    baseline = baseline if step else success_by_task(evaluator.held_out)
                    metrics |= measured
                    if self.logger:
                        self.logger.keep_evaluation(at, evaluator, self.state.groups)
                if self.logger and metrics:
                    self.logger.log(at, metrics)
                is_due = step % config.checkpoint_every == 0 or step == steps
                score = training_success(metrics)
                if self.logger and (is_due or self.checkpoints.would_be_best(score)):
                    self.checkpoints.save(
                        at,
                        score=score,
                        weights=self.state.train.policy,
                        optimizer=self.state.train.opt_state if step else None,
                        memory=(self.state.arrays(), baseline),
                    )
                shown |= {key: metrics[key] for key in _SHOWN if key in metrics}
                bar.set_postfix(shown, refresh=False)
                bar.update(min(step, 1))

    def _start(self, name: str, stage: Stage[Any], resumed: Position | None) -> float:
        """Sets the stage's first state, and gives the seconds that the stage took to get ready."""
        # Without the last stage's optimiser, so that two are never held at once.
        train = TrainState(self.state.train.policy, self.state.train.frozen, None)
        self.state = StageState(train=train)
        started, devices, reference = time.perf_counter(), self.context.devices, None
        if stage.needs_reference and resumed:
            at, arch = Position(name, 0), self.context.model.arch
            reference = replicate(policies.trained_weights(self.checkpoints, at, arch), devices)
        elif stage.needs_reference:
            reference = copy_weights(train.trained)
        state = stage.init(train, reference and train.frozen | dict(reference))
        seconds, train, reference = time.perf_counter() - started, state.train, None
        if resumed and resumed.step:
            shapes = jax.eval_shape(fresh_optimizer_state, train.trained)
            opt_state = self.checkpoints.read(resumed, "optimizer", shapes)
        else:
            opt_state = fresh_optimizer_state(train.trained)
        train = train._replace(opt_state=replicate(opt_state, devices))
        self.state = dataclasses.replace(state, train=train)
        return seconds
