"""Advantages: how much better each rollout did than the others of its group.

Rewards are `[groups, G]`. `valid` marks the rollouts that count. The rest (lost to an
environment error, say) enter no statistic and get an advantage of 0.
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def grpo_advantages(
    rewards: ArrayLike,
    *,
    normalize_std: bool = True,
    eps: ArrayLike = 1e-6,
    valid: ArrayLike | None = None,
) -> jax.Array:
    """GRPO (arXiv 2402.03300): (r − μ) / (s + eps), with the sample standard deviation s.

    Without `normalize_std` it is Dr.GRPO's r − μ (arXiv 2503.20783).
    """
    rewards, valid = _checked(rewards, valid)
    centred = _centred(rewards, valid)
    return _divide(centred, _std(centred, valid) + eps) if normalize_std else centred


def rloo_advantages(rewards: ArrayLike, *, valid: ArrayLike | None = None) -> jax.Array:
    """RLOO (arXiv 2402.14740): the reward minus the others' mean, (r − μ) G / (G − 1)."""
    rewards, valid = _checked(rewards, valid)
    return _divide(_centred(rewards, valid) * _count(valid), _count(valid) - 1)


def passk_advantages(
    rewards: ArrayLike,
    *,
    normalize_std: bool = True,
    eps: ArrayLike = 1e-6,
    valid: ArrayLike | None = None,
) -> jax.Array:
    """verl's grpo_passk: (best − second best) / (s + eps) for the best rollout, and 0 for the rest.

    A tie for best zeroes the group, so binary rewards give a signal only at one success in G.
    """
    rewards, valid = _checked(rewards, valid)
    is_best = (
        jnp.arange(rewards.shape[1]) == jnp.where(valid, rewards, -jnp.inf).argmax(-1)[:, None]
    )
    second = rewards.max(-1, keepdims=True, where=valid & ~is_best, initial=-jnp.inf)
    gap = jnp.where(is_best & (_count(valid) > 1), rewards - second, 0)
    return _divide(gap, _std(_centred(rewards, valid), valid) + eps) if normalize_std else gap


def analytic_passk_advantages(
    rewards: ArrayLike, *, k: ArrayLike = 4, eps: ArrayLike = 1e-6, valid: ArrayLike | None = None
) -> jax.Array:
    """Pass@k training (arXiv 2508.10751), for binary rewards. Any reward above 0 is a success.

    With f failures, R = 1 − C(f, k) / C(G, k) estimates pass@k. A success gets 1 − R and a failure
    1 − R − C(f − 1, k − 1) / C(G − 1, k − 1), both over √(R (1 − R)) + eps.
    """
    rewards, valid = _checked(rewards, valid)
    failed, i = valid & (rewards <= 0), jnp.arange(rewards.shape[1])
    # The chance that draw i fails too, given that the draws before it did.
    fails = _divide(jnp.maximum(_count(failed) - i, 0).astype(rewards.dtype), _count(valid) - i)
    drawn = (i < k) & (i < _count(valid))
    all_fail = fails.prod(-1, keepdims=True, where=drawn)
    others_fail = fails.prod(-1, keepdims=True, where=drawn & (i > 0))
    mixed = valid & (_count(failed) < _count(valid))
    advantages = jnp.where(mixed, all_fail - failed * others_fail, 0)
    return _divide(advantages, jnp.sqrt(all_fail * (1 - all_fail)) + eps)


def turn_advantages(
    turn_rewards: ArrayLike,
    *,
    gamma: ArrayLike = 0.9,
    normalize_std: bool = True,
    eps: ArrayLike = 1e-4,
    valid: ArrayLike | None = None,
) -> jax.Array:
    """GRPO at each turn t, on the return from there on: Σ_{u ≥ t} gamma^(u − t) r_u.

    Rewards and result are `[groups, G, turns]`, with rewards of 0 after an episode's end. A reward
    credits its own turn in full, earlier turns less, and later turns not at all.
    """
    turn_rewards = jnp.asarray(turn_rewards)
    chex.assert_rank(turn_rewards, 3)
    by_turn = jnp.moveaxis(turn_rewards, -1, 0).astype(jnp.result_type(turn_rewards, float))

    def step_back(later: jax.Array, rewards: jax.Array) -> tuple[jax.Array, jax.Array]:
        returns = (rewards + gamma * later).astype(rewards.dtype)
        return returns, grpo_advantages(returns, normalize_std=normalize_std, eps=eps, valid=valid)

    _, advantages = jax.lax.scan(step_back, jnp.zeros_like(by_turn[0]), by_turn, reverse=True)
    return jnp.moveaxis(advantages, 0, -1)


# What `algo.advantage` may name. A function that is added here needs no other change.
ADVANTAGES: dict[str, Callable[..., jax.Array]] = {
    "grpo": grpo_advantages,
    "rloo": rloo_advantages,
    "passk": passk_advantages,
    "analytic_passk": analytic_passk_advantages,
    "turn": turn_advantages,
}


def _checked(rewards: ArrayLike, valid: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
    rewards = jnp.asarray(rewards)
    valid = jnp.ones(rewards.shape, bool) if valid is None else jnp.asarray(valid, bool)
    chex.assert_rank(rewards, 2)
    chex.assert_equal_shape([rewards, valid])
    return rewards.astype(jnp.result_type(rewards, float)), valid


def _count(valid: jax.Array) -> jax.Array:
    return valid.sum(-1, keepdims=True)


def _centred(rewards: jax.Array, valid: jax.Array) -> jax.Array:
    # The float mean of equal rewards can differ from them, and dividing by s would blow that
    # rounding error up into an advantage. Shifting by one of the rewards makes it exactly 0.
    best = rewards.max(-1, keepdims=True, where=valid, initial=-jnp.inf)
    shifted = jnp.where(valid, rewards - best, 0)
    return jnp.where(valid, shifted - _divide(shifted.sum(-1, keepdims=True), _count(valid)), 0)


def _std(centred: jax.Array, valid: jax.Array) -> jax.Array:
    return jnp.sqrt(_divide(jnp.square(centred).sum(-1, keepdims=True), _count(valid) - 1))


def _divide(x: jax.Array, y: jax.Array) -> jax.Array:
    """x / y in the dtype of x, and 0 where y is not positive."""
    return jnp.where(y > 0, x / jnp.where(y > 0, y, 1), 0).astype(x.dtype)
