import json

import numpy as np
import pytest
from scipy import stats

from support.episodes import call, demonstrate, play
from support.models import write_model
from turnax.envs.game.rules import CLOSE_RANGE, GUNNER
from turnax.experiments import read_metrics
from turnax.experiments.runs.folder import RunFolder
from turnax.scripts.cli import main
from turnax.scripts.reproductions import NAMES, horizon_cliff, variants


@pytest.mark.reproduction
@pytest.mark.parametrize("name", NAMES)
def test_each_runs_at_toy_size_and_tunes_apart(tmp_path, capsys, name):
    assert main(["reproduce", name, "--toy", "--workers", "0", "--out", str(tmp_path)]) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    low, high = result["interval"]
    assert low <= result["measured"] <= high
    assert f"Verdict: {result['verdict']}" in capsys.readouterr().out
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    for run in tmp_path.glob("tuning/runs/*"):
        config = RunFolder(run).config()
        assert (config.eval.split, config.seed in result["seeds"]) == ("train", False)
    assert bool(result["tuning"]) == (tmp_path / "tuning").exists()
    if name == "curriculum":
        (probed,) = tmp_path.glob("runs/*published-rule*seed=0")
        assert read_metrics(probed)[-1]["rollout/episodes"] == (512 + 4) * 8


@pytest.mark.reproduction
def test_a_design_runs_on_a_pretrained_model_at_that_models_learning_rates(tmp_path):
    write_model(model := tmp_path / "model", max_position_embeddings=8192)
    overrides = f"policy={model}", "policy.lora_rank=2", "rollout.turn_tokens=64"
    overrides += "rollout.max_turns=2", "rollout.max_tokens=384"
    out = tmp_path / "out"
    assert (
        main(["reproduce", "passk", *overrides, "--toy", "--workers", "0", "--out", str(out)]) == 0
    )
    finals = [RunFolder(run) for run in out.glob("runs/game-grpo*")]
    assert len(finals) == 4
    for run in finals:
        assert (run.config().rl.learning_rate, run.config().policy.lora_rank) == (2e-5, 2)
        assert not run.model().is_tiny


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seeds", "4"], "takes 5 to"),
        (["steps=3"], "chooses steps"),
        (["rl.task=3"], "Did you mean 'rl.tasks'"),
    ],
)
def test_mistakes(tmp_path, capsys, arguments, message):
    assert main(["reproduce", "passk", *arguments, "--workers", "0", "--out", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_no_demonstration_passes_a_gunner_and_a_detour_can():
    env = variants.routes(with_gunners=True)
    tasks = env.declaration.tasks["train"]
    task = int(np.argmax((tasks.enemy == GUNNER) & (tasks.enemy_distance > CLOSE_RANGE)))
    item = ("medkit", "bandage")[tasks.item[task]]
    detour = [call("take_detour"), call("use_item", item=item), call("move", to="cover")]
    assert play(env, detour, task).metrics["new_route"] == 1
    played = [demonstrate(variants.routes(False), "recruit", task) for task in range(60)]
    dashes, smokes = (sum(p.metrics.get(x, 0) for p in played) for x in ("dash", "smoke_route"))
    assert 0 < dashes < smokes
    assert not any("new_route" in p.metrics for p in played)


def test_the_trainee_fails_the_hard_pool_and_solves_some_of_what_is_proposed_from_it():
    env, rng = variants.half_known(most=1), np.random.default_rng(0)
    declared = env.declaration
    assert not any(demonstrate(env, "trainee", task).success for task in range(40))
    assert all(demonstrate(env, "expert", task).success for task in range(10))
    parents = [declared.space.content(declared.tasks["train"], task) for task in range(100)]
    proposed = [variants.more_alike(parent, rng) for parent in parents]
    for task in proposed:
        declared.space.check(task)
    unknown = np.sum([np.array(task["alerts"]) >= variants.ops.KNOWN for task in proposed], -1)
    assert 0.1 < np.mean(unknown <= 1) < 0.5  # it does not know which kinds are easy


@pytest.mark.parametrize(("repairs", "most_errors"), [(False, 0), (True, 3)])
def test_with_independent_errors_an_operators_success_is_binomial(repairs, most_errors):
    success = horizon_cliff.scripted_success(30, 4000, 0, repairs, False)
    assert success == pytest.approx(stats.binom.cdf(most_errors, 30, 0.05), abs=0.02)
