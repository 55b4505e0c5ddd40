from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from turnax import algos
from turnax.algos.reductions import Mode

each_mode = pytest.mark.parametrize("mode", get_args(Mode))
LOSSES = {
    "clipped": lambda *args, mask: algos.clipped_loss(*args),
    "cispo": lambda *args, mask: algos.cispo_loss(*args),
    "gspo": lambda *args, mask: algos.gspo_loss(*args, mask, eps_low=0.5, eps_high=0.5),
}


def loss_and_grad(logp, mask, mode, name="clipped"):
    def loss(x):
        per_token = LOSSES[name](x, jnp.full_like(x, -1), jnp.arange(len(x)) - 1.5, mask=mask)
        return algos.aggregate(per_token, mask, mode=mode, norm_length=7)

    return jax.jit(jax.value_and_grad(loss))(logp)


@each_mode
@pytest.mark.parametrize("name", LOSSES)
def test_masked_rows_and_columns_change_nothing(mode, name):
    rng = np.random.default_rng(0)
    logp, mask = -2 * rng.random((4, 6), np.float32), rng.random((4, 6)) < 0.6
    loss, grad = loss_and_grad(logp, mask, mode, name)
    padding = [(0, 3), (0, 5)]
    padded = loss_and_grad(
        np.pad(logp, padding, constant_values=1e4), np.pad(mask, padding), mode, name
    )
    np.testing.assert_allclose(padded[0], loss, rtol=1e-5)
    np.testing.assert_allclose(padded[1], np.pad(grad, padding), rtol=1e-5)


@each_mode
def test_an_all_masked_batch_gives_zero(mode):
    loss, grad = loss_and_grad(-np.ones((2, 3), np.float32), np.zeros((2, 3), bool), mode)
    assert loss == 0
    assert not grad.any()


@each_mode
def test_parts_with_the_whole_denominator_add_up(mode):
    rng = np.random.default_rng(1)
    values, mask = rng.normal(size=(6, 5)), rng.random((6, 5)) < 0.4
    compute = {"mode": mode, "norm_length": 3}
    whole = mask.sum() if mode == "token-mean" else mask.any(-1).sum()
    parts = [
        algos.aggregate(values[s], mask[s], denominator=whole, **compute) for s in np.s_[:1, 1:]
    ]
    np.testing.assert_allclose(sum(parts), algos.aggregate(values, mask, **compute), rtol=1e-5)


def test_the_clip_stops_the_gradient_only_in_the_direction_of_the_advantage():
    logp, advantages = jnp.log(jnp.array([[10.0], [10.0], [0.1], [0.1]])), jnp.array([2.0, -2] * 2)
    grad = jax.grad(lambda x: algos.clipped_loss(x, 0 * logp, advantages).sum())(logp)
    np.testing.assert_allclose(grad[:, 0], [0, 20, -0.2, 0], rtol=1e-5)


@pytest.mark.parametrize(("ratio", "grpo", "cispo"), [(1.0, -2, -2), (10.0, 0, -5 * 2)])
def test_cispo_keeps_the_gradient_that_grpo_clips(ratio, grpo, cispo):
    old = jnp.full((1, 1), -4.0)
    for loss, expected in [(algos.clipped_loss, grpo), (algos.cispo_loss, cispo)]:
        grad = jax.grad(lambda x, f=loss: f(x, old, jnp.array([2.0])).sum())(old + np.log(ratio))
        np.testing.assert_allclose(grad, expected)


def test_an_extreme_ratio_stays_finite():
    logp = jnp.array([[0.0, -500.0]])
    assert jnp.isfinite(algos.clipped_loss(logp, logp[:, ::-1], -jnp.ones(1))).all()
    assert jnp.isfinite(algos.kl_penalty(logp, logp[:, ::-1], estimator="k3")).all()


def test_the_expected_gradient_of_k2_is_that_of_the_kl():
    logits, reference = jnp.array([[0.3, -1.0, 2.0]]), jax.nn.log_softmax(jnp.array([[1.0, 0, 0]]))

    def kl(z):
        return (jax.nn.softmax(z) * (jax.nn.log_softmax(z) - reference)).sum()

    def expected_k2(z):
        return (jax.nn.softmax(logits) * algos.kl_penalty(jax.nn.log_softmax(z), reference)).sum()

    np.testing.assert_allclose(jax.grad(expected_k2)(logits), jax.grad(kl)(logits), atol=1e-6)


def test_bad_arguments_are_refused():
    x = jnp.zeros((2, 3))
    with pytest.raises(AssertionError):
        algos.clipped_loss(x, x, jnp.zeros(3))
    with pytest.raises(ValueError, match="unknown mode"):
        algos.aggregate(x, x, mode="mean")
    with pytest.raises(ValueError, match="needs norm_length"):
        algos.aggregate(x, x, mode="seq-mean-token-sum-norm")
    with pytest.raises(ValueError, match="unknown KL estimator"):
        algos.kl_penalty(x, x, estimator="k4")
