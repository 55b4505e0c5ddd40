"""Copies of the metrics in wandb and MLflow, for those who ask for them."""

import contextlib
import logging
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from turnax.experiments.config.loading import flatten, shareable
from turnax.experiments.config.schema import Config
from turnax.experiments.errors import UserError, describe
from turnax.experiments.files import write_text

Send = Callable[[dict[str, Any]], None]  # a row, with `total_step` counted over all stages

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def open_trackers(run: Path, config: Config) -> Iterator[Send]:
    stages, steps = list(config.plan), list(config.plan.values())
    wanted = [(config.wandb.project, _wandb), (config.mlflow.uri, _mlflow)]
    with contextlib.ExitStack() as stack:
        trackers = [stack.enter_context(opened(run, config)) for on, opened in wanted if on]

        def send(row: dict[str, Any]) -> None:
            for tracker in trackers:
                tracker(
                    row | {"total_step": sum(steps[: stages.index(row["stage"])]) + row["step"]}
                )

        yield send


@contextlib.contextmanager
def _wandb(run: Path, config: Config) -> Iterator[Send]:
    import wandb

    if not (id_file := run / "wandb-id").exists():
        write_text(id_file, uuid.uuid4().hex[:16])
    try:
        session = wandb.init(
            project=config.wandb.project,
            entity=config.wandb.entity,
            group=config.wandb.group,
            mode=config.wandb.mode,
            name=run.name,
            id=id_file.read_text().strip(),
            resume="allow",
            dir=run,
            config=shareable(config),
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        raise UserError(
            f"wandb did not start ({describe(error)}). Try wandb.mode=offline."
        ) from None
    # wandb drops a step lower than its last, and ours start again with each stage and resume. So
    # its own step only counts rows, and the charts use `total_step`.
    session.define_metric("*", step_metric="total_step")
    with session:
        yield session.log


@contextlib.contextmanager
def _mlflow(run: Path, config: Config) -> Iterator[Send]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # nobody asked for that traffic
    try:
        from mlflow import MlflowClient
        from mlflow.entities import Metric
    except ImportError:
        raise UserError("mlflow.uri needs MLflow: pip install 'turnax[mlflow]'") from None
    try:
        client = MlflowClient(os.path.expandvars(config.mlflow.uri or ""))
        run_id = _mlflow_run(client, run, config)
    except Exception as error:  # of MLflow, or of any store behind it
        raise UserError(f"MLflow did not start: {describe(error)}") from None
    has_failed = False

    def send(row: dict[str, Any]) -> None:
        nonlocal has_failed
        now = int(time.time() * 1000)
        metrics = [
            Metric(_mlflow_name(name), value, now, row["total_step"])
            for name, value in row.items()
            if "/" in name and value is not None
        ]
        try:
            client.log_batch(run_id, metrics)
        except Exception as error:  # a tracker that is down must not end the training
            if not has_failed:
                _log.warning("warning: MLflow is missing metrics: %s", describe(error))
            has_failed = True

    status = "FAILED"
    try:
        yield send
        status = "FINISHED"
    finally:
        with contextlib.suppress(Exception):
            client.set_terminated(run_id, status)


def _mlflow_run(client: Any, run: Path, config: Config) -> str:
    """The one that this folder logged to before, if the store has it, or else a new one."""
    from mlflow.entities import Param
    from mlflow.exceptions import MlflowException

    if (id_file := run / "mlflow-id").exists():
        with contextlib.suppress(MlflowException):
            client.update_run(run_id := id_file.read_text().strip(), "RUNNING")
            return run_id
    name = config.mlflow.experiment
    known = client.get_experiment_by_name(name)
    experiment = known.experiment_id if known else client.create_experiment(name)
    run_id = str(client.create_run(experiment, run_name=run.name).info.run_id)
    params = [Param(_mlflow_name(k), str(v)) for k, v in flatten(shareable(config)).items()]
    client.log_batch(run_id, params=params)
    write_text(id_file, run_id)
    return run_id


def _mlflow_name(name: str) -> str:
    """It refuses most punctuation, and anything that could be read as another path."""
    parts = (re.sub(r"[^\w.\- ]|^\.+", "_", part) or "_" for part in name.split("/"))
    return "/".join(parts)[:250]
