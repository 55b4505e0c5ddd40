"""`rl.lag`: sampling a later batch during an update."""

import threading

import pytest

from support.runs import reproducible, toy_config
from turnax.experiments import train
from turnax.experiments.rollout.hosted import HostedRollouts
from turnax.experiments.training.learner import HostLearner

LAGGED = "rl.lag=1", "steps=4", "eval.every=0"


def test_a_batch_is_one_update_old_and_a_run_repeats_whichever_side_is_first(tmp_path, monkeypatch):
    rows = train(toy_config("Ascii", *LAGGED), tmp_path / "whole", progress=False)
    gaps = [row["analysis/logp_gap/mean"] for row in rows[1:]]
    assert gaps[0] < 1e-5 < 1e-3 < min(gaps[1:])
    assert rows[2]["train/importance_weight"] != pytest.approx(1, abs=1e-5)
    assert [row["rollout/episodes"] for row in rows[1:]] == [32, 64, 96, 128]

    # Now no update can begin until the next batch is complete, which shows that they overlap.
    sampled, update, roll_out = threading.Semaphore(0), HostLearner.update, HostedRollouts.__call__

    def waiting_update(*args):
        assert sampled.acquire(timeout=120)
        return update(*args)

    def signalling_rollout(self, variables, request):
        episodes = roll_out(self, variables, request)
        if request.policy_version == f"rl-{request.step - 2}":
            sampled.release()
        return episodes

    monkeypatch.setattr(HostLearner, "update", waiting_update)
    monkeypatch.setattr(HostedRollouts, "__call__", signalling_rollout)
    for steps in (2, 4):
        train(toy_config("Ascii", *LAGGED, f"steps={steps}"), tmp_path / "cut", progress=False)
    assert reproducible(tmp_path / "cut")[3:] == reproducible(tmp_path / "whole")[3:]


def test_with_a_longer_lag_each_batch_is_that_old_and_a_run_resumes(tmp_path, monkeypatch):
    versions, roll_out = {}, HostedRollouts.__call__

    def noting_rollout(self, variables, request):
        if request.split == "train" and request.group_size > 1:
            assert request.step not in versions
            versions[request.step] = request.policy_version
        return roll_out(self, variables, request)

    train(toy_config("Ascii", *LAGGED, "rl.lag=2"), tmp_path / "whole", progress=False)
    monkeypatch.setattr(HostedRollouts, "__call__", noting_rollout)
    for steps in (2, 4):
        config = toy_config("Ascii", *LAGGED, "rl.lag=2", f"steps={steps}")
        train(config, tmp_path / "cut", progress=False)
    assert [versions[step] for step in range(2, 7)] == ["rl-0", "rl-0", "rl-1", "rl-2", "rl-3"]
    assert reproducible(tmp_path / "cut")[3:] == reproducible(tmp_path / "whole")[3:]
