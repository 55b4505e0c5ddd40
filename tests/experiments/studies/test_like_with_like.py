"""A comparison compares like with like, and no lost episode or lucky draw decides it."""

import json
import shutil

import jax
import numpy as np
import pytest

from support.runs import TOY, TOYS
from turnax.experiments import UserError, compare, load_config, sweep, train
from turnax.experiments.core import statistics
from turnax.experiments.core.stopwatch import Stopwatch
from turnax.experiments.runs import evaluations
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.runs.scores import score
from turnax.scripts import measure_coverage

QUICK = [*TOY[1:], "steps=0", "policy.merges=0", "monitor.tasks=0"]
COIN = """
import gymnasium

class Coin(gymnasium.Env):
    def __init__(self, call, num_tasks=None, turns=1):
        self.call, self.num_tasks, self.turns = call, num_tasks, turns

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.turns
        return str(options["task"]), {}

    def step(self, action):
        self.left -= 1
        won = self.call == "always" or (self.np_random.random() < 0.5) == (self.call == "heads")
        return "", 1.0, not self.left, False, {} if self.left else {"success": won}
"""


@pytest.fixture
def coin(tmp_path):
    (tmp_path / "coin.py").write_text(COIN)
    return {"env": f"{tmp_path}/coin.py:Coin", "policy": "tiny", "algo": "grpo"}


def write_run(path, *overrides, seed=0, last=None, **info):
    config = load_config("game", ["steps=2", "sft.steps=0", f"seed={seed}", *overrides])
    path.mkdir(parents=True)
    RunFolder(path).describe(config, {"format_version": 3, **info}, None)
    rows = [{"stage": "rl", "step": step, "eval/success": 1.0} for step in range(2)]
    rows.append({"stage": "rl", "step": 2} | (last or {"eval/success": 0.5}))
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def seeds_of_methods(folder):
    (result,) = compare(folder / "runs", folder / "out")
    return sorted(row["seeds"] for row in result["summary"])


@pytest.mark.parametrize("luck", measure_coverage.LUCK)
def test_equal_methods_that_share_their_luck_seldom_have_a_winner(luck):
    assert measure_coverage.false_winners_by_luck(luck, 10, 64, 600) < 0.07


def test_a_real_gap_is_still_found():
    rng, found = np.random.default_rng(0), 0
    for _ in range(100):
        tasks = rng.uniform(0.2, 0.7, 256)
        a, b = (
            1.0 * (rng.random((10, 256)) < tasks + lead + rng.normal(0, 0.05, (10, 1)))
            for lead in (0.1, 0)
        )
        finals = a.mean(1), b.mean(1)
        variance = statistics.task_variance(a, b) + statistics.seed_variance(*finals)
        found += statistics.p_value_with_luck(*finals, variance) < statistics.LEVEL
    assert found > 75


@pytest.mark.slow
def test_coins_that_are_part_of_the_tasks_name_no_winner_and_skill_does(tmp_path, coin):
    spec = coin | {"grid": {"env.call": ["heads", "tails", "always"]}, "seeds": 5}
    sweep(spec, tmp_path / "runs", [*QUICK, "eval.tasks=31"], workers=0)
    (result,) = compare(tmp_path / "runs", tmp_path / "out")
    heads, tails, _ = (row["final_iqm"] for row in result["summary"])
    assert heads == pytest.approx(1 - tails) != pytest.approx(tails)
    assert [row["higher"] for row in result["pairs"]] == ["cannot tell", *["env.call=always"] * 2]
    assert "sampled at temperature 1" in result["text"]


def test_evaluation_draws_from_the_runs_seed_at_the_temperature_of_rl(tmp_path, coin):
    def evaluation(seed, *overrides):
        options = "env.call=heads", "env.num_tasks=160", "eval.tasks=31", f"seed={seed}"
        run = tmp_path / f"{seed}{overrides}"
        train(load_config(coin, [*QUICK, *options, *overrides]), run, progress=False)
        return json.loads((run / "eval/during-training.json").read_text())

    first, other = evaluation(0, "rl.temperature=0.7"), evaluation(1)
    greedy = evaluation(0, "eval.temperature=0")
    assert [x["temperature"] for x in (first, other, greedy)] == [0.7, 1, 0]
    assert greedy["by_task"] == first["by_task"] != other["by_task"]


def test_a_warm_start_is_known_by_its_weights(tmp_path):
    write_run(base := tmp_path / "base")
    for seed in range(5):
        write_run(tmp_path / f"runs/{seed}", f"policy={base}", seed=seed, base_weights="a")
    assert seeds_of_methods(tmp_path) == [5]
    shutil.copytree(base, copy := tmp_path / "copy")
    write_run(tmp_path / "runs/moved", f"policy={copy}", seed=5, base_weights="a")
    for seed in (6, 7):  # once the run at that path has been trained further
        write_run(tmp_path / f"runs/{seed}", f"policy={base}", seed=seed, base_weights="b")
    assert seeds_of_methods(tmp_path) == [2, 6]


def test_a_results_file_keeps_seeds_with_their_own_warm_starts_together_and_no_path(tmp_path):
    for seed in range(5):
        write_run(warm := tmp_path / f"warm/{seed}", seed=seed)
        write_run(tmp_path / f"runs/{seed}", f"policy={warm}", seed=seed, base_weights=str(seed))
    file = tmp_path / "out/results.json"
    for source in (tmp_path / "runs", file, file):
        (result,) = compare(source, tmp_path / "out")
        assert [row["seeds"] for row in result["summary"]] == [5]
        assert str(tmp_path) not in file.read_text()


def test_a_teacher_is_known_by_its_weights_and_a_file_by_its_content(tmp_path):
    for seed in range(4):
        (data := tmp_path / f"copy{seed}.jsonl").write_text("{}")
        options = f"sft.data={data}", "rl.teacher=some/model"
        write_run(
            tmp_path / f"runs/{seed}", *options, seed=seed, models={"rl.teacher": "aaab"[seed]}
        )
    assert seeds_of_methods(tmp_path) == [1, 3]


def test_the_final_score_is_the_last_evaluations_with_every_lost_episode_a_failure(tmp_path):
    stalled = {"eval/return": 9.0, "eval/end/finished": 0.0, "eval/end/token_limit": 0.85}
    lossy = {"eval/success": 1.0, "eval/episodes": 8, "eval/lost_episodes": 7}
    write_run(tmp_path / "runs/a", "rl.epochs=2", last=stalled)
    write_run(tmp_path / "runs/b", "rl.epochs=3", last=lossy | {"eval/left_out_episodes": 6})
    (result,) = compare(tmp_path / "runs", tmp_path / "out")
    assert [row["final_iqm"] for row in result["summary"]] == [0, 0.25]
    assert "| 85% |" in result["text"]
    assert score(lossy, "eval/success") == 1 / 8  # as format 2 logged it
    returns = {"eval/return": 4.0, "eval/return_min": -4.0, "eval/episodes": 4}
    assert score(returns | {"eval/left_out_episodes": 1}, "eval/return") == 2


def test_a_setting_that_never_finishes_loses_in_tuning(tmp_path, coin):
    spec = coin | {"tune": {"rollout.max_turns": [2, 4]}, "tune_budget": 2, "tune_seeds": 1}
    options = "env.call=always", "env.turns=3"
    sweep(spec, tmp_path / "runs", [*QUICK, *options], workers=0)
    (tuning,) = json.loads((tmp_path / "runs/tuning.json").read_text())["methods"].values()
    assert tuning["trials"] == [[{"rollout.max_turns": 2}, [0]], [{"rollout.max_turns": 4}, [1]]]


def test_methods_are_never_ranked_by_rewards_of_their_own(tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    env = {"name": str(rows), "reward": f"{TOYS.with_name('pools.py')}:right"}
    spec = {"env": env, "policy": "tiny", "algo": "grpo"}
    with pytest.raises(UserError, match="a reward of its own"):
        sweep(spec | {"tune": {"env.reward_weights": [[1], [2]]}}, tmp_path / "tuned", workers=0)
    for seed in range(12):
        reward = "env.reward=" + ("outcome" if seed % 2 else "win_only")
        write_run(tmp_path / f"runs/{seed}", reward, seed=seed, last={"eval/return": seed % 2})
    (result,) = compare(tmp_path / "runs", tmp_path / "out", metric="eval/return")
    assert result["pairs"][0]["higher"] == "their rewards may differ"


def test_compiling_is_no_training_time(tmp_path):
    function = jax.jit(lambda x: jax.jit(lambda y: y + 1)(x) * 2)
    watches = [Stopwatch(), Stopwatch()]
    for watch in watches:
        with watch:
            function(1)
    assert 0 == watches[1].compiling < watches[0].compiling <= watches[0].seconds
    write_run(tmp_path / "runs/a", last={"eval/success": 1, "time/step": 9, "time/compile": 7})
    assert compare(tmp_path / "runs", tmp_path / "out")[0]["summary"][0]["seconds"] == 2


def test_methods_that_met_other_tasks_have_no_winner(tmp_path):
    for seed in range(12):
        run = tmp_path / f"runs/{seed}"
        write_run(run, f"rl.epochs={1 + seed % 2}", seed=seed, last={"eval/success": seed % 2})
        result = {"format_version": 1, "policy": "rl-2", "task_set": seed % 2, "checklist": {}}
        evaluations.write(run, result, evaluations.DURING_TRAINING)
    assert compare(tmp_path / "runs", tmp_path / "out")[0]["pairs"][0]["higher"].endswith("tasks")
