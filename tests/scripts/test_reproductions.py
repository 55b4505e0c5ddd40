import json

import pytest

from turnax.experiments import read_metrics
from turnax.experiments.runs.folder import RunFolder
from turnax.scripts.cli import main
from turnax.scripts.reproductions import NAMES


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
