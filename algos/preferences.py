"""Preference losses, one for each pair.

Arrays are `[pairs, tokens]`, and the two sides may differ in width. A log-ratio is the policy's
log-prob minus the reference's. A side scores h = Σ w · log-ratio. With z = β (h_chosen −
h_rejected) and label smoothing λ, the loss is −(1 − λ) log σ(z) − λ log σ(−z).
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def dpo_loss(
    chosen_logratio: ArrayLike,
    rejected_logratio: ArrayLike,
    chosen_mask: ArrayLike,
    rejected_mask: ArrayLike,
    *,
    beta: ArrayLike = 0.1,
    label_smoothing: ArrayLike = 0.0,
) -> jax.Array:
    """DPO (arXiv 2305.18290): w is 1 on the agent's tokens."""
    chosen, rejected = (
        _score(chosen_logratio, chosen_mask),
        _score(rejected_logratio, rejected_mask),
    )
    return _logistic(chosen, rejected, beta, label_smoothing)


def dmpo_loss(
    chosen_logratio: ArrayLike,
    rejected_logratio: ArrayLike,
    chosen_turn: ArrayLike,
    rejected_turn: ArrayLike,
    *,
    beta: ArrayLike = 0.1,
    gamma: ArrayLike = 0.7,
    label_smoothing: ArrayLike = 0.0,
) -> jax.Array:
    """DMPO (arXiv 2406.14868): in turn t of T, w = γ^t (1 − γ^(T − t)) / (1 − γ^T).

    Turns count from 0, with −1 on tokens that are not the agent's. Each side has its own T.
    """
    dtype = jnp.result_type(chosen_logratio, jnp.float32)
    chosen = _score(chosen_logratio, _turn_weights(chosen_turn, jnp.asarray(gamma, dtype)))
    rejected = _score(rejected_logratio, _turn_weights(rejected_turn, jnp.asarray(gamma, dtype)))
    return _logistic(chosen, rejected, beta, label_smoothing)


def dpo_loss_of_turns(
    chosen_logratio: jax.Array,
    rejected_logratio: jax.Array,
    chosen_turn: jax.Array,
    rejected_turn: jax.Array,
    *,
    beta: ArrayLike = 0.1,
    label_smoothing: ArrayLike = 0.0,
) -> jax.Array:
    """DPO with DMPO's arguments, which are what the trainer gives every pair loss."""
    sides = chosen_logratio, rejected_logratio, chosen_turn >= 0, rejected_turn >= 0
    return dpo_loss(*sides, beta=beta, label_smoothing=label_smoothing)


PAIR_LOSSES: dict[str, Callable[..., jax.Array]] = {"dpo": dpo_loss_of_turns, "dmpo": dmpo_loss}


def _turn_weights(turn: ArrayLike, gamma: jax.Array) -> jax.Array:
    t = jnp.asarray(turn).astype(gamma.dtype)
    turns = t.max(-1, keepdims=True) + 1
    # expm1 keeps the ratio accurate as γ nears 1, where its limit is (T − t) / T.
    ratio = jnp.expm1((turns - t) * jnp.log(gamma)) / jnp.expm1(turns * jnp.log(gamma))
    return jnp.where(t >= 0, gamma**t * jnp.where(gamma == 1, (turns - t) / turns, ratio), 0)


def _score(logratio: ArrayLike, weights: ArrayLike) -> jax.Array:
    logratio, weights = jnp.asarray(logratio), jnp.asarray(weights)
    chex.assert_rank(logratio, 2)
    chex.assert_equal_shape([logratio, weights])
    return (jnp.where(weights != 0, logratio, 0) * weights).sum(-1).astype(logratio.dtype)


def _logistic(
    chosen: jax.Array, rejected: jax.Array, beta: ArrayLike, flip: ArrayLike
) -> jax.Array:
    chex.assert_equal_shape([chosen, rejected])
    z = beta * (chosen - rejected)
    return -(1 - flip) * jax.nn.log_sigmoid(z) - flip * jax.nn.log_sigmoid(-z)
