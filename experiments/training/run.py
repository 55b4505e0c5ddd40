"""A run: checks its config, opens or resumes its folder, and takes its stages through the loop."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from tqdm.contrib.logging import logging_redirect_tqdm

from turnax.algos.update import TrainState
from turnax.experiments.config.advice import pointless_choices
from turnax.experiments.config.loading import secrets_of
from turnax.experiments.config.schema import Config
from turnax.experiments.config.settings import settings
from turnax.experiments.core import buckets, hosts
from turnax.experiments.core.compilation_cache import compile_alike_on_all_hosts
from turnax.experiments.core.devices import Devices, on_all_hosts
from turnax.experiments.core.errors import UserError, hiding
from turnax.experiments.core.files import local_path, naming_disk_errors
from turnax.experiments.core.integrations import find_feature
from turnax.experiments.core.memory_maps import forget_programs_if_crowded
from turnax.experiments.core.placement import place
from turnax.experiments.core.preemption import deferring_sigterm
from turnax.experiments.models.memory import check_fits, naming_memory_errors
from turnax.experiments.models.weights import fingerprint
from turnax.experiments.runs import policies
from turnax.experiments.runs.base import base_info, keep_base
from turnax.experiments.runs.checkpoints import Checkpoints, Position
from turnax.experiments.runs.folder import RunFolder, kept_checkpoints, lock_run, new_info
from turnax.experiments.runs.learning_curve import plot_learning_curve
from turnax.experiments.runs.metrics_log import Row, open_log, read_metrics, rows_up_to
from turnax.experiments.runs.saving import CheckpointWriter
from turnax.experiments.runs.scores import has_verdicts
from turnax.experiments.tasks.sources import TaskSource, check_trainable, evaluated_on, open_source
from turnax.experiments.training.devices import training_devices
from turnax.experiments.training.judge.stage import JudgeStage
from turnax.experiments.training.loop import Loop
from turnax.experiments.training.player import Player
from turnax.experiments.training.preference import PreferenceStage
from turnax.experiments.training.provenance import Provenance
from turnax.experiments.training.rl.stage import RLStage
from turnax.experiments.training.run_logger import RunLogger
from turnax.experiments.training.sft import SFTStage
from turnax.experiments.training.stage import OfflineState, Stage

STAGES: dict[str, Callable[[Config, Player, Provenance], Stage[Any]]] = {
    "sft": SFTStage,
    "preference": PreferenceStage,
    "rl": RLStage,
    "judge": JudgeStage,
}
_log = logging.getLogger(__name__)


@buckets.taking_urls("out")
def train(
    config: Config, out: str | Path, *, progress: bool = True, accept_changes: bool = False
) -> list[Row]:
    """Trains, or resumes the same run in `out`. Returns the rows of its `metrics.jsonl`.

    A resume is refused if the user's code or data has changed, unless `accept_changes` is set.
    On SIGTERM it saves at the end of the step, and raises a `KeyboardInterrupt`.
    After `jax.distributed.initialize`, every host calls this with the same arguments.
    """
    with open_run(config, out, progress=progress, accept_changes=accept_changes) as loop:
        loop.start()
        while not loop.is_done:
            loop.advance()
    return hosts.broadcast(read_metrics(local_path(out)) if hosts.is_primary() else [])


@contextlib.contextmanager
def open_run(
    config: Config, out: str | Path, *, progress: bool, accept_changes: bool
) -> Iterator[Loop]:
    """Checks everything, takes the folder, and yields the loop of the stages that are left."""
    advice = "Its checkpoints are intact. Free some space, and the same command resumes."
    with hosts.failing_together(), naming_disk_errors(out, advice), contextlib.ExitStack() as stack:
        stack.enter_context(hiding(secrets_of(config)))
        stack.enter_context(naming_memory_errors(config))
        forget_programs_if_crowded()
        devices, writes = training_devices(config), hosts.is_primary()
        compile_alike_on_all_hosts()
        hosts.check_same(settings(config) | {"the number of devices": len(devices)})
        for warning in pointless_choices(config) if writes else ():
            _log.warning("warning: %s", warning)
        _check_gate(config)
        folder = RunFolder(local_path(out).resolve())
        if writes:
            stack.enter_context(lock_run(local_path(out), config, accept_changes))
        checkpoints = Checkpoints(folder.path, list(config.plan))
        resumed = next(reversed(checkpoints.positions()), None)
        hosts.check_same({"the latest checkpoint": resumed}, "They must share the --out folder.")
        config = folder.resumed_config(config) if resumed else config
        kept = kept_checkpoints(folder, config) if resumed else []
        earlier = []
        if writes and resumed:
            earlier = rows_up_to(folder.path, config.plan, checkpoints, resumed, accept_changes)
        begun = folder.path if resumed else None
        source = _trainable_source(config, begun)
        model, variables = (
            policies.trained_policy(folder) if resumed else policies.load_policy(config, source)
        )
        check_fits(model.arch, config, devices)
        # It takes a pass over the weights, which a resume on one host can do without.
        digest = fingerprint(variables) if not resumed or jax.process_count() > 1 else ""
        hosts.check_same({"the fingerprint of the weights": digest})
        info = folder.info() if resumed else new_info(devices, digest)
        if not resumed:
            info |= base_info(model, variables)
        trained, frozen = policies.split_weights(variables)
        state = place(TrainState(trained, frozen, None), devices, config.shard)
        if writes and config.shard:
            _warn_if_mostly_whole(state, devices)

        player = stack.enter_context(Player(config, model, source, devices, folder.recordings))
        player.has_had_verdicts = hosts.broadcast(has_verdicts(earlier))
        provenance = Provenance(config, source, folder, resumes=bool(resumed))
        names = _unfinished(config, resumed)
        stages = {name: _open_stage(name, config, player, provenance) for name in names}
        hosts.check_same({"their arithmetic": player.model.compute})
        info["models"] = _with_models(info.get("models", {}), provenance.models)
        logger = None
        if writes:  # only now that everything has been checked
            folder.claim(config)
            info |= {"evaluated_on": evaluated_on(config, source)} if source else {}
            folder.describe(config, info | {"kept_checkpoints": kept}, None if resumed else model)
            provenance.begin_history(begun)
            if not resumed:
                keep_base(folder, config, model, frozen)
            buckets.upload(folder.path)  # so that any other command finds whose folder this is
            log = stack.enter_context(open_log(folder.path, config, earlier))
            logger = RunLogger(folder, config, model.chat, log, source)
        stack.enter_context(logging_redirect_tqdm())
        quiet = not (progress and writes)
        signals = stack.enter_context(deferring_sigterm())
        with CheckpointWriter(checkpoints, config.keep_checkpoints, kept) as writer:
            loop = Loop(
                config=config,
                player=player,
                provenance=provenance,
                checkpoints=checkpoints,
                writer=writer,
                logger=logger,
                quiet=quiet,
                signals=signals,
                stages=stages,
                state=OfflineState(state),
                resumed=resumed,
            )
            del state, variables, trained, frozen
            with contextlib.closing(loop):
                yield loop
        if writes:
            rows = read_metrics(folder.path)
            plot_learning_curve(rows, config.eval_temperature, folder.path / "learning_curve.png")


class Checked(NamedTuple):
    warnings: list[str]
    most_together: int  # how many such runs suit one program, or 0 if its steps cannot be mapped


def check(config: Config) -> Checked:
    """Raises what `train` would before any episode."""
    _check_gate(config)
    devices, source = training_devices(config), _trainable_source(config)
    model = policies.load_policy(config, source)[0]
    check_fits(model.arch, config, devices)
    most_together = 0
    with hiding(secrets_of(config)), Player(config, model, source, devices) as player:
        provenance = Provenance(config, source)
        for name in config.plan:
            if name == "sft":
                SFTStage(config, player, provenance, plays=False)
            elif type(stage := _open_stage(name, config, player, provenance)) is RLStage:
                most_together = (
                    stage.trainer.compiled.most_together if stage.trainer.compiled else 0
                )
    return Checked(list(pointless_choices(config)), most_together)


def _open_stage(name: str, config: Config, player: Player, provenance: Provenance) -> Stage[Any]:
    has_phases = config.evolution.proposals or config.rl.kl_anchor == "phase"
    make = find_feature("evolving tasks") if name == "rl" and has_phases else STAGES[name]
    stage: Stage[Any] = make(config, player, provenance)
    return stage


def _warn_if_mostly_whole(state: TrainState, devices: Devices) -> None:
    count = len(on_all_hosts(devices))
    matrices = [x for x in jax.tree.leaves(state) if x.ndim > 1]
    whole = sum(x.nbytes for x in matrices if x.is_fully_replicated)
    if count > 1 and (share := whole / sum(x.nbytes for x in matrices)) > 0.1:
        _log.warning(
            "warning: %.0f%% of the weights are not sharded, since %d devices divide neither side "
            "of their matrices. Use a power of two.",
            100 * share,
            count,
        )


def _check_gate(config: Config) -> None:
    """Makes a misspelt measure fail now, and not after the training."""
    gated_areas = find_feature("checklist gate")
    gated_areas(config)


def _trainable_source(config: Config, run: Path | None = None) -> TaskSource | None:
    source = open_source(config, run)
    if any(config.plan.values()):
        check_trainable(source)
    return source


def _with_models(stored: dict[str, str], loaded: dict[str, str]) -> dict[str, str]:
    """The fingerprints of a run's judges and teachers, which must not change while it uses them."""
    for key, own in loaded.items():
        if stored.get(key, own) != own:
            raise UserError(f"{key} has changed since this run began with it")
    return stored | loaded


def _unfinished(config: Config, resumed: Position | None) -> list[str]:
    names = list(config.plan)
    if resumed is None:
        return names
    return names[names.index(resumed.stage) + (resumed.step == config.plan[resumed.stage]) :]
