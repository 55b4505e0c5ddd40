import json
import logging
import subprocess
import time

import filelock
import jax
import pytest

from support.runs import QUICK, TOY, TOYS, TURNAX, contents, reproducible, toy_config
from turnax.experiments import UserError, sweep, train
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.studies.sweeps import pool
from turnax.scripts.cli import main

ASCII = {"env": f"{TOYS}:Ascii", "policy": "tiny", "algo": "grpo"}


@pytest.mark.slow
def test_seeds_and_numbers_compile_nothing_more_and_a_point_equals_its_run_alone(
    quick_run, tmp_path, caplog
):
    arms = {
        "same": {},
        "other": {"rl.learning_rate": 3e-4, "algo.eps_high": 0.3, "rl.kl_coef": 0.2},
    }
    arms["other"] |= {"rl.temperature": 1.2, "curriculum.high": 0.9, "sft.weight_decay": 0.1}
    train(RunFolder(quick_run).config(), tmp_path / "first", progress=False)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        errors = sweep(
            {"extends": "game", "arms": arms, "seeds": 2}, tmp_path / "sweep", QUICK, workers=0
        )
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text
    runs = [reproducible(tmp_path / "sweep/runs" / name) for name in errors]
    assert [run == reproducible(quick_run) for run in runs] == [True, False, False, False]
    assert RunFolder(tmp_path / "sweep/runs/same,seed=1").config().wandb.group == "sweep"


@pytest.mark.slow
def test_a_killed_sweep_resumes_and_a_crash_stops_no_other_point(tmp_path):
    arms = {"crashes": {"env": f"{TOYS}:Crashing"}, "fails": {"env": f"{TOYS}:Broken"}, "works": {}}
    (file := tmp_path / "sweep.yaml").write_text(json.dumps(ASCII | {"arms": arms}))
    more = [*TOY[1:], "steps=12", "checkpoint_every=2"]
    command, run = (
        [*TURNAX, "sweep", file, *more, "--out", tmp_path / "out"],
        tmp_path / "out/runs/works",
    )
    with subprocess.Popen(
        [*command, "--workers", "1"], stderr=subprocess.PIPE, text=True
    ) as process:
        while not (run / "checkpoints/rl-2").exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
        assert "crashes: FAILED: its process ended with status -9" in process.stderr.read()
    with filelock.FileLock(run / ".turnax.lock", timeout=60):  # its worker does not outlive it
        assert len(reproducible(run)) < 13
    assert "failed in every episode" in (tmp_path / "out/logs/fails.log").read_text()

    assert main([*map(str, command[3:]), "--workers", "0", "--shard", "2/3"]) == 0
    train(toy_config("Ascii", *more), tmp_path / "alone", progress=False)
    assert reproducible(run) == reproducible(tmp_path / "alone")
    assert main([*map(str, command[3:]), "--workers", "0", "--shard", "1/3"]) == 1


def test_shards_cover_the_sweep_once_and_a_grown_sweep_keeps_its_runs(tmp_path):
    quick = [*TOY[1:], "steps=0"]
    shares = [
        list(sweep(ASCII | {"seeds": 3}, tmp_path, quick, shard=(i, 2), workers=0)) for i in (1, 2)
    ]
    assert shares == [["seed=1"], ["seed=0", "seed=2"]]
    before = contents(tmp_path / "runs")
    assert list(sweep(ASCII | {"seeds": 4}, tmp_path, quick, workers=0).values()) == [None] * 4
    assert before.items() < contents(tmp_path / "runs").items()
    with pytest.raises(
        UserError, match=r"seed=0 and 3 more: its folder holds a different run: rl\.tasks"
    ):
        sweep(ASCII | {"seeds": 4}, tmp_path, [*quick, "rl.tasks=8"], workers=0)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"rl.minibatches": [1, 5]}, "rl.minibatches=5: .*must divide"),
        ({"env.reward": ["outcome", "won"]}, "env.reward cannot be 'won'"),
        ({"sft.demonstrator": ["expert", "novise"]}, "Did you mean 'novice'"),
        ({"sft.data": [None, "missing.jsonl"]}, "cannot read missing.jsonl"),
        ({"monitor.token": [None, "two words"]}, "must be one token"),
    ],
)
def test_every_point_is_checked_before_the_first_starts(tmp_path, grid, message):
    with pytest.raises(UserError, match=message):
        sweep({"extends": "game", "grid": grid}, tmp_path / "out", workers=0)
    assert not list(tmp_path.iterdir())


def test_someone_elses_folder_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match="not a sweep"):
        sweep(ASCII | {"seeds": 1}, tmp_path, workers=0)
    assert len(list(tmp_path.iterdir())) == 1


def test_each_worker_gets_its_own_gpus(monkeypatch):
    monkeypatch.setattr(pool, "_accelerators", lambda: ("gpu", 4))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,6,7")
    workers = pool.open_pool(None, devices=2, all_tiny=False)._workers
    assert [one._environment["CUDA_VISIBLE_DEVICES"] for one in workers] == ["2,3", "6,7"]
