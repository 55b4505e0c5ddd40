"""The one training loop. A run is a list of stages, and can resume in the middle of any."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from turnax.algos.policy.transformer import Variables
from turnax.algos.update import TrainState
from turnax.experiments import hosts
from turnax.experiments.analysis.alarms import training_success
from turnax.experiments.analysis.curve import plot_learning_curve
from turnax.experiments.compilation_cache import compile_alike_on_cpu_hosts
from turnax.experiments.config.advice import pointless_choices
from turnax.experiments.config.loading import flatten, storable
from turnax.experiments.config.schema import Config
from turnax.experiments.devices import choose_devices, replicate
from turnax.experiments.evaluation.gate import gated_areas
from turnax.experiments.files import local_path, naming_disk_errors
from turnax.experiments.models.weights import fingerprint
from turnax.experiments.rollout.environments import TaskEnv
from turnax.experiments.rollout.sources import Setting, evaluated_on, open_setting
from turnax.experiments.rollout.summary import Metrics
from turnax.experiments.runs import policies
from turnax.experiments.runs.checkpoints import Checkpoints, Position
from turnax.experiments.runs.folder import RunFolder, claim, kept_checkpoints, new_info
from turnax.experiments.runs.metrics_log import Row, open_log, read_metrics, rows_up_to
from turnax.experiments.training import monitor
from turnax.experiments.training.agent import Agent
from turnax.experiments.training.judging import JudgeStage
from turnax.experiments.training.preference import PreferenceStage
from turnax.experiments.training.records import Records
from turnax.experiments.training.rl import RL
from turnax.experiments.training.sft import SFT, read_files
from turnax.experiments.training.stage import Stage, copy_weights, fresh_optimizer_state

STAGES: dict[str, Callable[[Agent], Stage]] = {
    "sft": SFT,
    "preference": PreferenceStage,
    "rl": RL,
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
        devices, writes = choose_devices(config.devices), hosts.is_first()
        compile_alike_on_cpu_hosts()
        settings = flatten(storable(config, by_variable=False))
        hosts.check_same(settings | {"the number of devices": len(devices)})
        for warning in pointless_choices(config) if writes else ():
            _log.warning("warning: %s", warning)
        gated_areas(config)  # a misspelt measure fails now, and not after the training
        folder = RunFolder(local_path(out).resolve())
        if writes:
            stack.enter_context(claim(local_path(out), config, accept_changes))
        resumed = next(reversed(Checkpoints(folder.path, list(config.plan)).positions()), None)
        hosts.check_same({"the latest checkpoint": resumed}, "They must share the --out folder.")
        kept = kept_checkpoints(folder, config) if resumed else []
        checkpoints = Checkpoints(folder.path, list(config.plan), config.keep_checkpoints, kept)
        earlier = []
        if writes and resumed:
            earlier = rows_up_to(folder.path, config.plan, checkpoints, resumed, accept_changes)
        setting = _trainable_setting(config)
        if resumed:
            (model, variables), info = policies.trained_policy(folder), folder.info()
        else:
            model, variables = policies.starting_policy(config, setting)
            info = new_info(devices, fingerprint(variables))
        hosts.check_same({"the fingerprint of the weights": fingerprint(variables)})
        state = replicate(TrainState(*policies.split_weights(variables), None), devices)
        del variables

        agent = stack.enter_context(Agent(config, model, setting, devices, folder))
        stages = {name: STAGES[name](agent) for name in _unfinished(config, resumed)}
        hosts.check_same({"their arithmetic": agent.model.arch.arithmetic})
        records = None
        if writes:  # only now that everything has been checked
            info |= {"evaluated_on": evaluated_on(config, setting)} if setting else {}
            folder.describe(config, info | {"kept_checkpoints": kept}, None if resumed else model)
            if not resumed:
                policies.keep_base(folder, config, state.frozen)
            log = stack.enter_context(open_log(folder.path, config, earlier))
            records = Records(folder, config, model.chat, log)
        stack.enter_context(logging_redirect_tqdm())
        loop = _Loop(agent, checkpoints, records, progress and writes, state)
        del state
        for name in list(stages):
            loop.run(name, stages.pop(name), resumed if resumed and resumed.stage == name else None)

        rows = []
        if writes:
            rows = read_metrics(folder.path)
            plot_learning_curve(rows, folder.path / "learning_curve.png")
        return hosts.from_first(rows)


def check(config: Config) -> list[str]:
    """Raises what `train` would before it plays anything, and gives its warnings."""
    gated_areas(config)
    devices, setting = choose_devices(config.devices), _trainable_setting(config)
    with Agent(config, policies.starting_policy(config, setting)[0], setting, devices) as agent:
        for name in config.plan:
            (read_files if name == "sft" else STAGES[name])(agent)  # SFT would play its episodes
    return list(pointless_choices(config))


def _trainable_setting(config: Config) -> Setting | None:
    setting = open_setting(config)
    if isinstance(setting, TaskEnv) and any(config.plan.values()):
        setting.check_trainable()
    return setting


def _unfinished(config: Config, resumed: Position | None) -> list[str]:
    names = list(config.plan)
    if resumed is None:
        return names
    return names[names.index(resumed.stage) + (resumed.step == config.plan[resumed.stage]) :]


@dataclasses.dataclass
class _Loop:
    agent: Agent
    checkpoints: Checkpoints
    records: Records | None  # on the first host
    progress: bool
    state: TrainState

    def run(self, name: str, stage: Stage, resumed: Position | None) -> None:
        config, steps = self.agent.config, self.agent.config.plan[name]
        began = time.perf_counter()
        memory = stage.begin(self._reference(name, resumed) if stage.needs_reference else None)
        setup = time.perf_counter() - began
        self.state = self.state._replace(opt_state=None)  # so that two are never held at once
        opt_state = jax.eval_shape(fresh_optimizer_state, self.state.trained)
        if resumed and resumed.step:
            opt_state = self.checkpoints.read(resumed, "optimizer", opt_state)
        else:
            opt_state = fresh_optimizer_state(self.state.trained)
        self.state = self.state._replace(opt_state=replicate(opt_state, self.agent.learner.devices))
        del opt_state

        baseline = np.full(1, np.nan)  # each evaluated task's success at step 0, once it is known
        if resumed:
            memory, baseline = self.checkpoints.read(resumed, "memory", (memory, np.zeros(0)))

        first = resumed.step + 1 if resumed else 0
        shown: Metrics = {}
        with tqdm(
            desc=name, total=steps, initial=max(first - 1, 0), disable=not self.progress
        ) as bar:
            for step in range(first, steps + 1):
                hosts.meet()
                at, started = Position(name, step), time.perf_counter()
                metrics: Metrics = {}
                if step:
                    self.state, memory, metrics = stage.step(self.state, memory, step)
                    metrics["time/step"] = time.perf_counter() - started
                    metrics |= {"time/setup": setup} if step == 1 else {}
                if monitor.is_due(self.agent, name, step):
                    measured = monitor.measure(
                        self.agent, self.state.variables, name, step, baseline if step else None
                    )
                    baseline = baseline if step else measured.success_by_task
                    metrics |= measured.metrics
                    if self.records:
                        self.records.keep_evaluation(at, measured.held_out, stage.played)
                if self.records and metrics:
                    self.records.log(at, metrics)
                score, is_due = training_success(metrics), step % config.checkpoint_every == 0
                if self.records and (
                    is_due or step == steps or self.checkpoints.would_be_best(score)
                ):
                    self.checkpoints.save(
                        at,
                        score=score,
                        weights=self.state.trained,
                        optimizer=self.state.opt_state if step else None,
                        memory=(memory, baseline),
                    )
                shown |= {key: metrics[key] for key in _SHOWN if key in metrics}
                bar.set_postfix(shown, refresh=False)
                bar.update(min(step, 1))

    def _reference(self, name: str, resumed: Position | None) -> Variables:
        if not resumed:
            return self.state.frozen | dict(copy_weights(self.state.trained))
        weights = policies.trained_weights(
            self.checkpoints, Position(name, 0), self.agent.model.arch
        )
        return self.state.frozen | dict(replicate(weights, self.agent.learner.devices))
