import json

import pytest

from support.episodes import call, demonstrate, play
from turnax.experiments import read_metrics
from turnax.experiments.runs.folder import RunFolder
from turnax.scripts.cli import main
from turnax.scripts.reproductions import NAMES, variants


@pytest.mark.reproduction
@pytest.mark.parametrize("name", NAMES)
def test_each_runs_at_toy_size_and_tunes_apart(tmp_path, capsys, name):
    assert main(["reproduce", name, "--toy", "--workers", "0", "--out", str(tmp_path)]) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    low, high = result["interval"]
    assert low <= result["measured"] <= high
    assert f"Verdict: {result['verdict']}" in capsys.readouterr().out
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    for run in tmp_path.glob("runs/*-tuning-*"):
        config = RunFolder(run).config()
        assert (config.eval.split, config.seed in result["seeds"]) == ("train", False)
    if name == "curriculum":
        last = read_metrics(tmp_path / "runs/game-whole-pool-probe-0")[-1]
        assert last["rollout/episodes"] == (4 + 4) * 8


def test_a_verdict_needs_five_seeds(tmp_path, capsys):
    assert main(["reproduce", "passk", "--seeds", "4", "--out", str(tmp_path)]) == 2
    assert "takes 5 to" in capsys.readouterr().err


def test_routes_are_told_apart_and_the_recruit_shows_no_new_one():
    env, sniper = variants.routes(riflemen_only=False), 2
    task = env.declaration.tasks["train"].enemy.tolist().index(sniper)
    item = ("medkit", "bandage")[env.declaration.tasks["train"].item[task]]
    drive = [call("take_vehicle"), call("use_item", item=item), call("move", to="cover")]
    assert play(env, drive, task).metrics["new_route"] == 1
    played = [demonstrate(variants.routes(True), "recruit", task) for task in range(40)]
    assert (
        0 < sum(p.metrics["dash"] for p in played) < sum(p.metrics["smoke_route"] for p in played)
    )
    assert not any(tool in str(p.messages) for p in played for tool in ("take_", "covering"))
