import json
import socket
import struct
import time
from unittest import mock

import pytest

from support.runs import toy_config
from turnax.experiments import UserError, train


def offline_history(file):
    """wandb's offline file is a 7-byte header and then LevelDB log records of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) in range(1, 7):
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last part
            items, pending = Record.FromString(pending).history.item, b""
            if items:
                yield {
                    item.key or item.nested_key[0]: json.loads(item.value_json) for item in items
                }


def test_wandb_gets_every_row_when_asked_for(tmp_path):
    rows = train(
        toy_config("Ascii", "wandb.project=test", "wandb.mode=offline"), tmp_path, progress=False
    )
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    sent = list(offline_history(file))
    assert [row["total_step"] for row in sent] == [0, 1, 2]
    assert [{name: got[name] for name in row} for row, got in zip(rows, sent, strict=True)] == rows


def test_mlflow_gets_every_metric_in_one_run_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("reached the network"))
    monkeypatch.chdir(tmp_path)
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    for steps in (1, 2):
        config = toy_config("Gated", f"steps={steps}", f"mlflow.uri={uri}")
        rows = train(config, tmp_path / "run", progress=False)
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("turnax").experiment_id])
    assert (run.info.status, run.data.params["algo.name"]) == ("FINISHED", "grpo")
    history = client.get_metric_history(run.info.run_id, "time/step")
    assert [(m.step, m.value) for m in history] == [(r["step"], r["time/step"]) for r in rows[1:]]
    logged = {k for row in rows for k, v in row.items() if "/" in k and v is not None}
    assert len(run.data.metrics) == len(logged)
    with pytest.raises(UserError, match="would hold that password"):
        toy_config("Gated", "mlflow.uri=postgresql://me:secret@localhost/db")
    with pytest.raises(UserError, match="MLflow did not start"):
        train(toy_config("Gated", "mlflow.uri=nonsense://"), tmp_path / "other", progress=False)


def test_a_tracker_that_hangs_holds_up_no_step_and_later_gets_every_row(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    sent, metrics, failures = [], tmp_path / "metrics.jsonl", [ConnectionError("down")]

    def log_batch(self, run, rows=(), **_):
        deadline = time.monotonic() + 60
        while metrics.read_text().count("\n") < 3:  # it answers only once training is over
            assert time.monotonic() < deadline
            time.sleep(0.01)
        if rows and failures:
            raise failures.pop()
        sent.extend({row.step for row in rows})

    for name in ("get_experiment_by_name", "create_run", "set_terminated"):
        monkeypatch.setattr(MlflowClient, name, mock.Mock())
    monkeypatch.setattr(MlflowClient, "log_batch", log_batch)
    train(toy_config("Ascii", "mlflow.uri=http://127.0.0.1:1"), tmp_path, progress=False)
    assert sorted(sent) == [0, 1, 2]


def test_a_tracker_that_is_down_from_the_start_stops_nothing(tmp_path, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"mlflow.uri=http://127.0.0.1:{closed.getsockname()[1]}"
        assert len(train(toy_config("Ascii", uri), tmp_path, progress=False)) == 3
    assert "MLflow did not get 3 rows" in caplog.text


def test_trackers_are_off_by_default(quick_run):
    assert not [*quick_run.glob("wandb*"), *quick_run.glob("mlflow*")]
