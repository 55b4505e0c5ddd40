"""The benchmark does the work that it claims. Nothing here depends on how long that takes."""

import dataclasses
import json

import numpy as np
import pytest

from support.runs import TOY, TOYS
from turnax.algos import step
from turnax.experiments.studies.benchmark import measure
from turnax.experiments.studies.benchmark.synthetic import synthetic_model
from turnax.experiments.studies.benchmark.workloads import WORKLOADS
from turnax.scripts.cli import main

TINY = dataclasses.replace(WORKLOADS["tiny-1024"], tasks=2)
SOP = dataclasses.replace(WORKLOADS["sop-135m"], model=TINY.model)


@pytest.mark.parametrize("workload", [TINY, SOP], ids=["compiled", "hosted"])
@pytest.mark.slow
def test_a_step_has_the_workloads_tokens_and_trains_on_every_group(
    monkeypatch, capsys, tmp_path, workload
):
    update, batches = step.update_over_minibatches, []
    monkeypatch.setattr(
        step, "update_over_minibatches", lambda *x: batches.append(x[4][:2]) or update(*x)
    )
    monkeypatch.setattr(measure, "matmul_peak", lambda *_: 1e11)
    monkeypatch.setitem(WORKLOADS, "small", workload)
    assert main(["bench", "small", "--json", "--trace", str(tmp_path)]) == 0
    assert list(tmp_path.rglob("*.xplane.pb"))
    figures = json.loads(capsys.readouterr().out)
    assert figures["step_seconds"] > figures["update_seconds"] > 0 < figures["peak_rss_gb"]
    work = [figures[f"{x}_share_of_peak"] * figures[f"{x}_seconds"] for x in ("rollout", "update")]
    assert sum(work) == pytest.approx(figures["share_of_peak"] * figures["step_seconds"])
    assert figures["compile_seconds"] > figures["recompile_seconds"] == 0

    turns = [-1] * workload.prompt
    for turn in range(workload.turns):
        turns += [-1] * workload.reply * (turn > 0) + [turn] * workload.turn_tokens
    assert len(batches) == 3
    for episodes, advantages in batches:
        assert len(episodes.prefix) == workload.system
        np.testing.assert_array_equal(episodes.turn, np.tile(turns, (16, 1)))
        assert len(np.unique(episodes.tokens[:, : workload.prompt], axis=0)) == 2
        assert len(np.unique(episodes.tokens, axis=0)) == 16
        assert advantages.any(-1).all()


def test_operations_are_counted_as_a_loop_over_tokens_would_count_them():
    workload = WORKLOADS["sop-135m"]
    copies = [1] * 600 + [2] * 40 + [16] * 192
    layer = 576 * (576 + 192 + 192 + 576 + 3 * 1536)
    forward = sum(n * 30 * (layer + 2 * 576 * (i + 1)) for i, n in enumerate(copies))
    expected = 8 * (forward + 16 * 96 * 576 * 49_152)
    assert measure.needed_flops(workload, synthetic_model(workload).arch, 2) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sop-135"], "Did you mean 'sop-135m'"),
        (["tiny-1024", "algo=cispo"], "is part of the workload"),
        (["tiny-1024", "--steps", "0"], "at least 1 step"),
    ],
)
def test_mistakes_are_explained(capsys, arguments, message):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_configs_run_is_timed_after_the_steps_that_compile(tmp_path, capsys):
    (config := tmp_path / "toy.yaml").write_text(
        f"{{env: '{TOYS}:Ascii', policy: tiny, algo: grpo}}"
    )
    assert main(["bench", str(config), *TOY, "steps=5", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["timed_steps"] == 3
    assert figures["episodes_per_core_second"] > 0 < figures["final_success"]
    assert main(["bench", str(config), *TOY]) == 2
