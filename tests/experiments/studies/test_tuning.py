"""Tuning through real runs, in an environment whose success is a known function of an option."""

import csv
import json
import shutil
import subprocess

import pytest

from support.runs import TOY, TURNAX, contents
from turnax.experiments import UserError, compare, sweep
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.studies.sweeps import jobs
from turnax.scripts.cli import main

DIAL = """
import math
import gymnasium

class Dial(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(100)
    num_tasks, num_eval_tasks = 8, 8

    def __init__(self, x, peak, crash_above=math.inf):
        self.x, self.peak, self.crash_above = x, peak, crash_above

    def reset(self, *, seed=None, options=None):
        self.task, split = options["task"], options["split"]
        # Tuning on held-out tasks would choose a value ten times too large.
        self.miss = abs(math.log10(self.x / self.peak / (1 if split == "train" else 10)))
        return f"{split} {self.task}", {}

    def step(self, action):
        if self.x > self.crash_above:
            raise RuntimeError("too large")
        return "", 0.0, True, False, {"success": self.task >= 4 * self.miss}
"""
QUICK = [*TOY[1:], "steps=0", "policy.merges=0", "monitor.tasks=0"]


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    (file := tmp_path_factory.mktemp("dial") / "dial.py").write_text(DIAL)
    return {
        "env": f"{file}:Dial",
        "policy": "tiny",
        "algo": "grpo",
        "grid": {"env.peak": [1.0, 10.0]},
        "seeds": 2,
        "tune": {"env.x": [0.3, 1.0, 3.0]},
        "tune_seeds": 1,
    }


@pytest.fixture(scope="module")
def tuned(spec, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned")
    assert not any(sweep(spec, out, QUICK, workers=0).values())
    return out


def configs(folder):
    return [RunFolder(run).config() for run in sorted(folder.glob("runs/*"))]


def test_each_method_gets_its_own_best_from_equal_trials_on_other_seeds(tuned):
    finals = [(c.env.options["peak"], c.env.options["x"], c.seed) for c in configs(tuned)]
    assert finals == [(1, 1, 0), (1, 1, 1), (10, 9, 0), (10, 9, 1)]
    trials = configs(tuned / "tuning")
    assert {(config.eval.split, config.seed) for config in trials} == {("train", 1_000_000)}
    assert [config.env.options["peak"] for config in trials] == [1] * 5 + [10] * 5


def test_compare_shows_the_choices_and_no_tuning_run(tuned, tmp_path):
    (result,) = compare(tuned, tmp_path)
    assert [(row["method"], row["env.x"], row["settings_tried"]) for row in result["tuning"]] == [
        ("env.peak=1", "1", 5),
        ("env.peak=10", "9", 5),
    ]
    runs = csv.DictReader((tmp_path / "runs.csv").read_text().splitlines())
    assert [(row["seed"], row["value"]) for row in runs][:2] == [("0", "0.5"), ("1", "0.5")]
    trials = csv.DictReader((tmp_path / "sensitivity.csv").read_text().splitlines())
    assert [row["env.x"] for row in trials if row["chosen"] == "True"] == ["1.0", "9.0"]
    assert (tmp_path / "sensitivity.pdf").exists()
    assert not any(word in result["text"] for word in ("leave out", "evaluated on", "edge of"))


def test_a_resume_trains_nothing_and_a_smaller_budget_replaces_the_choice(spec, tuned, tmp_path):
    shutil.copytree(tuned, out := tmp_path / "copy")
    before = contents(out)
    assert list(sweep(spec, out, QUICK, workers=0).values()) == [None] * 4
    assert contents(out) == before
    sweep(spec | {"tune_budget": 3}, out, QUICK, workers=0)
    assert len(configs(out)) == 6
    (result,) = compare(out, tmp_path / "plots")
    assert [row["env.x"] for row in result["tuning"]] == ["1", "3"]
    assert [row["seeds"] for row in result["summary"]] == [2, 2]
    assert (
        r"edge of those tried: env.peak=10 (env.x)" in (tmp_path / "plots/summary.tex").read_text()
    )


def test_shards_that_run_one_after_another_agree(spec, tuned, tmp_path):
    shutil.copytree(tuned, out := tmp_path / "copy")
    for run in [*out.glob("runs/*"), *sorted(out.glob("tuning/runs/*"))[:2]]:
        shutil.rmtree(run)
    first, second = (sweep(spec, out, QUICK, shard=(i, 2), workers=0) for i in (0, 1))
    assert sorted([*first, *second]) == sorted(run.name for run in tuned.glob("runs/*"))
    assert sorted(name.partition(",")[0] for name in first) == ["env.peak=1.0", "env.peak=10.0"]
    assert (out / "tuning.json").read_text() == (tuned / "tuning.json").read_text()


def test_compare_warns_until_a_later_search_has_finished(spec, tuned, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    shutil.copytree(tuned, out := tmp_path / "copy")
    monkeypatch.setattr(jobs, "train", interrupt)
    with pytest.raises(KeyboardInterrupt):
        sweep(spec | {"tune": {"env.x": [2.0, 4.0]}}, out, QUICK, workers=0)
    monkeypatch.undo()
    assert "A later search is unfinished" in compare(out, tmp_path / "plots")[0]["text"]
    sweep(spec, out, QUICK, workers=0)
    assert (out / "tuning.json").read_text() == (tuned / "tuning.json").read_text()


@pytest.mark.slow
def test_shards_that_run_together_share_the_trials(spec, tuned, tmp_path):
    (file := tmp_path / "sweep.yaml").write_text(json.dumps(spec))
    command = [*TURNAX, "sweep", file, *QUICK, "--out", tmp_path / "out", "--workers", "0"]
    shards = [subprocess.Popen([*command, "--shard", f"{i}/2"]) for i in (0, 1)]
    assert [shard.wait() for shard in shards] == [0, 0]
    assert (tmp_path / "out/tuning.json").read_text() == (tuned / "tuning.json").read_text()
    assert len(configs(tmp_path / "out")) == 4


def test_a_failed_trial_is_reported_and_passed_over(spec, tmp_path, capsys):
    crashing = {"grid": {"env.peak": [10.0], "env.crash_above": [0.1, 2.0]}, "seeds": 1}
    (file := tmp_path / "sweep.yaml").write_text(json.dumps(spec | crashing | {"tune_budget": 3}))
    assert main(["sweep", str(file), *QUICK, "--out", str(tmp_path / "out"), "--workers", "0"]) == 1
    assert "1 of 1 points are finished" in capsys.readouterr().out
    assert [config.env.options["x"] for config in configs(tmp_path / "out")] == [1]
    assert "Some tuning runs failed" in compare(tmp_path / "out", tmp_path / "plots")[0]["text"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("sweep.json", {"points": {}}, "has not finished tuning"),
        ("tuning.json", {"methods": {"a": {"seeds": 3}}}, "tuning.json is damaged"),
    ],
)
def test_compare_says_why_there_is_no_result(tuned, tmp_path, name, content, message):
    shutil.copy(tuned / "sweep.json", tmp_path)
    (tmp_path / name).write_text(json.dumps({"format_version": 1} | content))
    with pytest.raises(UserError, match=message):
        compare(tmp_path, tmp_path / "out")
