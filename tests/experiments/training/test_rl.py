import shutil

import numpy as np
import pytest

from support.runs import agent_and_weights, toy_config
from turnax.algos.trajectory import Trajectory
from turnax.experiments import evaluate, load_config, read_metrics, train
from turnax.experiments.rollout.request import Request
from turnax.experiments.training.algorithm import OnlineAlgorithm
from turnax.experiments.training.learner import Learner


def test_rl_learns_a_users_environment(tmp_path):
    config = toy_config(
        "Ascii", "steps=25", "rl.learning_rate=3e-3", "eval.samples=32", "eval.temperature=1"
    )
    rows = train(config, tmp_path, progress=False)
    assert rows[0]["eval/success"] < 0.65
    assert rows[-1]["eval/success"] > 0.85


def test_the_metrics(quick_run):
    rows = read_metrics(quick_run)
    assert [(row["stage"], row["step"]) for row in rows] == [
        *(("sft", step) for step in range(1, 31)),
        *(("rl", step) for step in range(7)),
    ]
    assert [row["step"] for row in rows if "eval/success" in row] == [0, 3, 6]
    assert rows[29]["train/loss"] < rows[0]["train/loss"] / 5
    for row in rows[31:]:
        assert row["analysis/logp_gap/max"] < 1e-4
        assert row["rollout/episodes"] == 32 * row["step"]
        assert {
            "rollout/reward/mean",
            "rollout/reward/valid_mean",
            "rollout/turns/mean",
        } < row.keys()


@pytest.mark.parametrize("nan", ["false", "true"])
def test_a_graders_crash_is_counted_and_left_out(tmp_path, caplog, nan):
    config = toy_config("Flaky", f"env.nan={nan}", "eval.samples=8", "eval.temperature=1")
    row = train(config, tmp_path, progress=False)[-1]
    assert 0.2 < row["rollout/end/env_error"] < 0.8
    # Every episode that survives scores 1. Had the others scored 0, there would be a gradient.
    assert (row["rollout/reward/mean"], row["rollout/reward/zero_frac"]) == (1, 0)
    assert (row["analysis/zero_adv_groups"], row["rollout/reward/valid_mean"]) == (1, None)
    assert (row["train/grad_norm"], row["curriculum/in_band"], row["eval/success"]) == (0, 0, 1)
    assert row["analysis/logp_gap/max"] < 1e-4
    assert "episodes lost to" in caplog.text


def test_advantages_do_not_depend_on_observation_length():
    config = toy_config("Ascii")
    agent, variables = agent_and_weights(config)
    episodes = agent.rollouts(variables, Request("train", np.arange(4), 8, 1.0, (0,)))
    longer = episodes._replace(turn=np.pad(episodes.turn, [(0, 0), (9, 30)], constant_values=-1))
    a, b = (
        OnlineAlgorithm(config.algo, config.rl, agent.dialogue.limits).advantages(e)[e.turn >= 0]
        for e in (episodes, longer)
    )
    assert a.any()
    np.testing.assert_array_equal(a, b)


def test_the_same_rewards_in_another_order_give_the_same_return():
    rng = np.random.default_rng(0)
    rewards = rng.permuted(np.tile(np.float32([0.1, -0.3, 1, 1, -0.3, 0.7]), (50, 1)), axis=1)
    assert len(set(Trajectory(*[None] * 10)._replace(rewards=rewards).returns)) == 1


def test_a_non_finite_gradient_is_skipped_and_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(OnlineAlgorithm, "advantages", lambda _, e: np.full_like(e.logp, np.inf))
    rows = train(toy_config("Ascii"), tmp_path, progress=False)
    assert [(row["train/skipped_updates"], row["train/grad_norm"]) for row in rows[1:]] == [
        (1, None)
    ] * 2
    assert "gradient is not finite" in caplog.text


def test_probing_plays_the_whole_pool_and_is_counted(tmp_path):
    rows = train(toy_config("Ascii", "curriculum=probe"), tmp_path, progress=False)
    assert [row["rollout/episodes"] for row in rows[1:]] == [(16 + 4) * 8, 2 * (16 + 4) * 8]
    assert rows[1]["curriculum/unknown"] == 0


def test_several_updates_per_batch_see_every_row_each_epoch(tmp_path, monkeypatch):
    seen, update = [], Learner.update
    monkeypatch.setattr(
        Learner, "update", lambda *args: seen.append(args[2].tokens) or update(*args)
    )
    config = toy_config("Ascii", "steps=1", "rl.tasks=8", "rl.minibatches=2", "rl.epochs=2")
    row = train(config, tmp_path, progress=False)[-1]
    first, second = (
        {r.tobytes() for part in parts for r in part} for parts in (seen[:2], seen[2:])
    )
    assert (len(seen), len(first), first) == (4, 64, second)
    assert row["train/ratio_max"] > 1.001 > 1 + row["analysis/logp_gap/max"]


def test_evaluation_does_not_read_the_reward(quick_run, tmp_path):
    run = shutil.copytree(quick_run, tmp_path / "run")
    results = [
        evaluate(run, [f"env.reward={reward}", "checklist.areas=[tool_use]"]) | {"overrides": None}
        for reward in ("shaped", "win_only")
    ]
    assert results[0] == results[1]


def test_a_hosted_reward_follows_the_step_and_its_metrics_stay_out_of_evaluation(tmp_path):
    rows = train(toy_config("Scheduled"), tmp_path, progress=False)
    assert [row["rollout/metrics/reward/step"] for row in rows[1:]] == [1, 2]
    assert [name for name in rows[-1] if name.startswith("eval/") and "reward" in name] == []


def test_a_compiled_reward_follows_the_step():
    env = {"name": "sop", "reward": "scheduled", "dense_until": 1, "binary_from": 3}
    agent, variables = agent_and_weights(
        load_config({"env": env, "policy": "tiny", "algo": "grpo"})
    )
    requests = [Request("train", np.arange(1), 1, 1.0, (0,), step) for step in (1, 2, 3)]
    shares = [agent.rollouts(variables, r).metrics["reward/binary_share"] for r in requests]
    assert np.ravel(shares).tolist() == [0, 0.5, 1]


def test_bfloat16_rollouts_agree_with_the_trainer(tmp_path):
    row = train(toy_config("Ascii", "precision=bfloat16", "steps=1"), tmp_path, progress=False)[-1]
    assert row["analysis/logp_gap/max"] < 0.05 < row["train/grad_norm"]
