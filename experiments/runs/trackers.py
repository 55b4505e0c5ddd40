"""Copies of the metrics in wandb and MLflow, for those who ask for them.

Each tracker has a thread of its own, so one that is slow or down never holds training up.
"""

import collections
import contextlib
import functools
import logging
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from turnax.experiments.config.loading import flatten, shareable, with_secrets
from turnax.experiments.config.schema import Config
from turnax.experiments.core.errors import UserError, describe
from turnax.experiments.core.files import write_text
from turnax.experiments.core.redaction import secrets_in

Row = dict[str, Any]  # with `total_step`, which is counted over all stages

RETRY_SECONDS = 5.0
PATIENCE_SECONDS = 15.0  # at the end of a run, for a tracker that makes no progress

_log = logging.getLogger(__name__)


class _Tracker(Protocol):
    """Its constructor raises for a mistake in the config, and reaches no network."""

    name: str
    secrets: list[str]

    def start(self) -> None: ...

    def log(self, row: Row) -> None: ...

    def finish(self, has_failed: bool) -> None: ...


@contextlib.contextmanager
def open_trackers(run: Path, config: Config) -> Iterator[Callable[[Row], None]]:
    stages, steps = list(config.plan), list(config.plan.values())
    kinds: list[Callable[[Path, Config], _Tracker]] = [_Wandb, _MLflow]
    wanted = zip([config.wandb.project, config.mlflow.uri], kinds, strict=True)
    with contextlib.ExitStack() as stack:
        senders = [stack.enter_context(_Sender(kind(run, config))) for on, kind in wanted if on]

        def send(row: Row) -> None:
            total_step = sum(steps[: stages.index(row["stage"])]) + row["step"]
            for sender in senders:
                sender.put(row | {"total_step": total_step})

        yield send


class _Sender:
    """Rows wait here while a tracker is down, and go out when it is back."""

    def __init__(self, tracker: _Tracker) -> None:
        self._tracker, self._rows = tracker, collections.deque[Row]()
        self._news, self._closing = threading.Event(), threading.Event()
        self._has_started = self._has_warned = self._run_failed = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def put(self, row: Row) -> None:
        self._rows.append(row)
        self._news.set()

    def __enter__(self) -> "_Sender":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._run_failed, left = error is not None, None
        self._closing.set()
        self._news.set()
        while self._thread.is_alive() and left != (left := len(self._rows)):
            self._thread.join(PATIENCE_SECONDS)
        self._has_warned = True  # nothing will be tried again
        if self._rows:
            message = "warning: %s did not get %d rows. metrics.jsonl has them all."
            _log.warning(message, self._tracker.name, len(self._rows))

    def _work(self) -> None:
        is_last_try = False
        while not is_last_try:
            self._news.clear()
            is_last_try = self._closing.is_set()
            try:
                self._flush()
            except Exception as error:  # of the tracker, or of any store behind it
                if not self._has_warned:
                    why = describe(error, self._tracker.secrets)
                    _log.warning(
                        "warning: %s fails, and is tried again: %s", self._tracker.name, why
                    )
                self._has_warned = True
                self._rows.rotate(-1)  # so that a row that it refuses holds up no other
                self._closing.wait(RETRY_SECONDS)
            else:
                self._news.wait(0 if is_last_try else None)
        if self._has_started:
            with contextlib.suppress(Exception):
                self._tracker.finish(self._run_failed)

    def _flush(self) -> None:
        if not self._has_started:
            self._tracker.start()
            self._has_started = True
        while self._rows:
            self._tracker.log(self._rows[0])
            self._rows.popleft()


class _Wandb:
    name = "wandb"

    def __init__(self, run: Path, config: Config) -> None:
        import wandb

        self._wandb, self._run, self._config, self.secrets = wandb, run, config, list[str]()
        if not (id_file := run / "wandb-id").exists():
            write_text(id_file, uuid.uuid4().hex[:16])
        self._id = id_file.read_text().strip()

    def start(self) -> None:
        own = self._config.wandb
        # Its metadata would hold the command line, and any secret on it.
        settings = {"console": "off", "x_disable_meta": True, "finish_timeout": PATIENCE_SECONDS}
        self._session = self._wandb.init(
            project=own.project,
            entity=own.entity,
            group=own.group,
            mode=own.mode,
            name=self._run.name,
            id=self._id,
            resume="allow",
            reinit="create_new",
            dir=self._run,
            config=shareable(self._config),
            settings=self._wandb.Settings(**settings),
        )
        # wandb drops a step lower than its last, and ours start again with each stage and resume.
        # So its own step only counts rows, and the charts use `total_step`.
        self._session.define_metric("*", step_metric="total_step")

    def log(self, row: Row) -> None:
        self._session.log(row)

    def finish(self, has_failed: bool) -> None:
        self._session.finish(exit_code=int(has_failed))


class _MLflow:
    name = "MLflow"

    def __init__(self, run: Path, config: Config) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # nobody asked for that traffic
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # its own take 4 minutes
        try:
            from mlflow import MlflowClient
        except ImportError:
            raise UserError("mlflow.uri needs MLflow: pip install 'turnax[mlflow]'") from None
        self._run, self._config = run, config
        uri = with_secrets({"uri": config.mlflow.uri}, "mlflow")["uri"]
        self.secrets, self._connect = secrets_in(uri), functools.cache(lambda: MlflowClient(uri))
        if not uri.startswith(("postgres", "mysql", "mssql")):  # those connect at once
            try:
                self._connect()
            except Exception as error:  # of MLflow, or of any store behind it
                raise UserError(f"MLflow did not start: {describe(error, self.secrets)}") from None

    def start(self) -> None:
        """Goes on in the entry that this folder logged to before, if the store has it."""
        from mlflow.entities import Param
        from mlflow.exceptions import MlflowException

        client, id_file = self._connect(), self._run / "mlflow-id"
        if id_file.exists():
            self._id = id_file.read_text().strip()
            try:
                client.update_run(self._id, "RUNNING")
                return
            except MlflowException as error:
                if error.get_http_status_code() >= 500:  # it is down, and has not lost the entry
                    raise
        name = self._config.mlflow.experiment
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        self._id = str(client.create_run(experiment, run_name=self._run.name).info.run_id)
        settings = flatten(shareable(self._config)).items()
        client.log_batch(self._id, params=[Param(_mlflow_name(k), str(v)) for k, v in settings])
        write_text(id_file, self._id)

    def log(self, row: Row) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(_mlflow_name(name), value, now, row["total_step"])
            for name, value in row.items()
            if "/" in name and value is not None
        ]
        self._connect().log_batch(self._id, metrics)

    def finish(self, has_failed: bool) -> None:
        self._connect().set_terminated(self._id, "FAILED" if has_failed else "FINISHED")


def _mlflow_name(name: str) -> str:
    """It refuses most punctuation, and anything that could be read as another path."""
    parts = (re.sub(r"[^\w.\- ]|^\.+", "_", part) or "_" for part in name.split("/"))
    return "/".join(parts)[:250]
