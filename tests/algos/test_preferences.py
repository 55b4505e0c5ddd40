import jax
import numpy as np
import pytest

from turnax import algos
from turnax.algos.logprobs import Scores
from turnax.algos.objectives import Targets
from turnax.experiments import load_config
from turnax.experiments.training.parts import preference_objective

RNG = np.random.default_rng(0)
CHOSEN, REJECTED = RNG.normal(size=(2, 5, 6)).astype(np.float32)
TURNS = np.tile([-1, 0, 0, -1, 1, 2], (5, 1)), np.tile([0, -1, 1, 1, -1, -1], (5, 1))


def weighted(chosen_weights, rejected_weights):
    return np.logaddexp(0, -0.1 * (CHOSEN @ chosen_weights - REJECTED @ rejected_weights))


def test_with_one_turn_dmpo_is_dpo():
    masks = [turn >= 0 for turn in TURNS]
    dmpo = algos.dmpo_loss(CHOSEN, REJECTED, *(mask - 1 for mask in masks))
    np.testing.assert_allclose(dmpo, algos.dpo_loss(CHOSEN, REJECTED, *masks), rtol=1e-6)


@pytest.mark.parametrize(
    ("gamma", "chosen", "rejected"),
    [
        (1 - 1e-7, [0, 1, 1, 0, 2 / 3, 1 / 3], [1, 0, 1 / 2, 1 / 2, 0, 0]),
        (1e-9, [0, 1, 1, 0, 0, 0], [1, 0, 0, 0, 0, 0]),
    ],
)
def test_dmpo_approaches_its_limits_in_float32(gamma, chosen, rejected):
    actual = algos.dmpo_loss(CHOSEN, REJECTED, *TURNS, gamma=gamma)
    np.testing.assert_allclose(actual, weighted(chosen, rejected), rtol=1e-5)


@pytest.mark.parametrize("loss", [algos.dpo_loss, algos.dmpo_loss])
def test_padding_one_side_with_nan_changes_nothing(loss):
    marks, fill = (TURNS, -1) if loss is algos.dmpo_loss else ([t >= 0 for t in TURNS], False)
    run = jax.value_and_grad(lambda *args: loss(*args).sum())
    value, grad = run(CHOSEN, REJECTED, *marks)
    chosen, chosen_marks = (
        np.pad(x, [(0, 0), (0, 3)], constant_values=v)
        for x, v in [(CHOSEN, np.nan), (marks[0], fill)]
    )
    padded = run(chosen, REJECTED, chosen_marks, marks[1])
    np.testing.assert_allclose(padded[0], value, rtol=1e-6)
    np.testing.assert_allclose(padded[1], np.pad(grad, [(0, 0), (0, 3)]), rtol=1e-6)


def test_the_logged_margin_is_the_one_inside_the_loss():
    logp, turn = (np.stack(sides, 1).reshape(10, 6) for sides in ((CHOSEN, REJECTED), TURNS))
    objective = preference_objective(
        load_config("game-dmpo", ["algo.gamma=0", "algo.beta=0.1"]).algo
    )
    measured = objective.measure(Scores(logp, logp), Targets(turn, ref_logp=0 * logp))
    margin = 0.1 * (CHOSEN[:, 1:3].sum(1) - REJECTED[:, 0])
    np.testing.assert_allclose(measured["preference/margin"][0], margin, atol=1e-6)
    np.testing.assert_array_equal(measured["preference/accuracy"][0], margin > 0)
    lengths = [
        measured[f"preference/{side}_{unit}"][0][0]
        for side in ("chosen", "rejected")
        for unit in ("tokens", "turns")
    ]
    assert lengths == [4, 3, 3, 2]
