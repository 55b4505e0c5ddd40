"""A file of its own, which runs late: whatever follows it must compile everything again."""

import logging

import jax
import pytest

from support.runs import quick_config, toy_config
from turnax.experiments import train


@pytest.mark.parametrize(
    "make", [quick_config, lambda *more: toy_config("Ascii", "eval.every=3", *more)]
)
@pytest.mark.slow
def test_nothing_compiles_after_the_first_step(tmp_path, monkeypatch, caplog, make):
    import turnax.experiments.training.rl.step as rl

    step, compiled = rl.RLStage.step, {}

    def watched(self, state, number):
        compiled[number - 1] = caplog.text.count("Compiling ")
        caplog.clear()
        return step(self, state, number)

    monkeypatch.setattr(rl.RLStage, "step", watched)
    jax.clear_caches()
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        train(make("steps=6"), tmp_path, progress=False)
    assert compiled[0] > 0
    assert [compiled[step] for step in range(2, 6)] == [0] * 4
