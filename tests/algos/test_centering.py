"""Score centering: against TRL 1.21's values, and against its definition."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from turnax import algos
from turnax.algos.policy.compute import MASK_VALUE

GOLDEN = json.loads((Path(__file__).parents[1] / "golden/trl/centering.json").read_text())


def mean_loss(logits, sampler_logits, tokens, advantages, top, **bounds):
    """Each has a first axis of tokens."""
    logp, sampler_logp = jax.nn.log_softmax(logits), jax.nn.log_softmax(sampler_logits)
    sampler_top_logp, ids = jax.lax.top_k(sampler_logp, top)
    chosen = jnp.arange(len(tokens)), tokens
    top_logp = jnp.take_along_axis(logp, ids, -1)
    arrays = logp[chosen], sampler_logp[chosen], advantages, top_logp, sampler_top_logp
    return algos.centered_loss(*(x[None] for x in arrays), **bounds).mean()


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["name"])
def test_the_loss_and_its_gradient_are_trls(case):
    inputs = {name: jnp.asarray(x) for name, x in case["inputs"].items()}
    loss, grad = jax.value_and_grad(mean_loss)(inputs.pop("logits"), **inputs, **case["params"])
    np.testing.assert_allclose(loss, case["loss"], rtol=1e-5)
    np.testing.assert_allclose(grad, case["grad"], atol=1e-6)


def test_a_constant_advantage_does_not_pull_the_policy_anywhere():
    logits, sampler_logits = np.random.default_rng(0).normal(size=(2, 1, 12)).astype(np.float32)

    def expected_gradient(top):
        def of_token(token):
            return jax.grad(mean_loss)(logits, sampler_logits, token[None], jnp.ones(1), top)[0]

        return jnp.abs(jax.nn.softmax(sampler_logits[0]) @ jax.vmap(of_token)(jnp.arange(12))).sum()

    assert expected_gradient(12) < 1e-6 < 0.01 < expected_gradient(1)


def test_tokens_that_were_not_reported_leave_the_plain_policy_gradient():
    logp, nothing = -np.ones((1, 3), np.float32), np.full((1, 3, 2), MASK_VALUE, np.float32)

    def total(logp, top_logp):
        return algos.centered_loss(logp, -np.ones((1, 3)), np.ones(1), top_logp, nothing).sum()

    d_logp, d_top = jax.grad(total, (0, 1))(logp, np.full((1, 3, 2), -2.0, np.float32))
    np.testing.assert_array_equal(d_logp, -np.ones((1, 3)))
    assert not d_top.any()
