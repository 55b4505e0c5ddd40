"""Per-token policy losses.

Token arrays are `[rows, tokens]`; `advantages` is that or `[rows]`. In the formulas x, o and q are
the current, sampling-time and reference log-probs, and ρ = exp(x − o). Only x carries gradient.
"""

from collections.abc import Callable
from typing import Literal

import chex
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from turnax.algos.policy.compute import MASK_VALUE

KLEstimator = Literal["k1", "k2", "k3"]

_MAX_LOG_RATIO = 20.0
_MAX_LOG_ROW_RATIO = 10.0
_LEAST_PROBABILITY = 1e-37  # that is divided by


def clipped_loss(
    logp: ArrayLike,
    old_logp: ArrayLike,
    advantages: ArrayLike,
    *,
    eps_low: ArrayLike = 0.2,
    eps_high: ArrayLike = 0.2,
    dual_clip: ArrayLike | None = None,
) -> jax.Array:
    """PPO's loss, as GRPO uses it: max(−Aρ, −A clip(ρ, 1 − eps_low, 1 + eps_high)).

    With `dual_clip` c (arXiv 1912.09729), a negative advantage costs at most −Ac.
    """
    ratio = importance_ratio(logp, old_logp)
    advantages = _per_token(advantages, ratio)
    loss = _pessimistic(ratio, advantages, eps_low, eps_high)
    if dual_clip is not None:
        loss = jnp.where((advantages < 0) & (ratio > dual_clip), -advantages * dual_clip, loss)
    return loss


def cispo_loss(
    logp: ArrayLike,
    old_logp: ArrayLike,
    advantages: ArrayLike,
    *,
    weight_min: ArrayLike | None = None,
    weight_max: ArrayLike | None = 5.0,
) -> jax.Array:
    """CISPO (arXiv 2506.13585): −sg(clip(ρ, weight_min, weight_max)) A x.

    The weight is clipped and not the update, so no token loses its gradient.
    """
    weight = stop_gradient(jnp.clip(importance_ratio(logp, old_logp), weight_min, weight_max))
    return -weight * _per_token(advantages, weight) * jnp.asarray(logp)


def gspo_loss(
    logp: ArrayLike,
    old_logp: ArrayLike,
    advantages: ArrayLike,
    mask: ArrayLike,
    *,
    eps_low: ArrayLike = 3e-4,
    eps_high: ArrayLike = 4e-4,
) -> jax.Array:
    """GSPO (arXiv 2507.18071): the clipped loss with one ratio for a row, u = exp(mean(x − o)).

    Each token's ratio is sg(u) exp(x − sg(x)), which lets advantages differ along a row.
    """
    log_ratio, mask = _log_ratio(logp, old_logp), jnp.asarray(mask, bool)
    chex.assert_equal_shape([log_ratio, mask])
    log_ratio = jnp.where(mask, log_ratio, 0)
    log_u = log_ratio.sum(-1, keepdims=True) / jnp.maximum(mask.sum(-1, keepdims=True), 1)
    log_ratio = stop_gradient(log_u) + (log_ratio - stop_gradient(log_ratio))
    ratio = jnp.exp(jnp.minimum(log_ratio, _MAX_LOG_ROW_RATIO))
    return _pessimistic(ratio, _per_token(advantages, ratio), eps_low, eps_high)


def sapo_loss(
    logp: ArrayLike,
    old_logp: ArrayLike,
    advantages: ArrayLike,
    *,
    tau_pos: ArrayLike = 1.0,
    tau_neg: ArrayLike = 1.05,
) -> jax.Array:
    """SAPO (arXiv 2511.20347): −A (4/τ) σ(τ (ρ − 1)), a smooth gate in place of the clip.

    τ is `tau_pos` where A > 0, and `tau_neg` elsewhere.
    """
    ratio = importance_ratio(logp, old_logp)
    advantages = _per_token(advantages, ratio)
    tau = jnp.where(advantages > 0, tau_pos, tau_neg).astype(ratio.dtype)
    return -advantages * 4 / tau * jax.nn.sigmoid(tau * (ratio - 1))


def dppo_loss(
    logp: ArrayLike,
    old_logp: ArrayLike,
    advantages: ArrayLike,
    *,
    delta_low: ArrayLike = 0.15,
    delta_high: ArrayLike = 0.15,
    weight_max: ArrayLike | None = 20.0,
) -> jax.Array:
    """DPPO (arXiv 2602.04879) with total variation: CISPO's loss inside a trust region.

    A token is dropped once its probability has moved by more than delta in the way that A pushes.
    """
    loss = cispo_loss(logp, old_logp, advantages, weight_max=weight_max)
    moved, rises = jnp.exp(logp) - jnp.exp(old_logp), _per_token(advantages, loss) > 0
    return jnp.where(jnp.where(rises, moved > delta_high, -moved > delta_low), 0, loss)


def centered_loss(
    logp: ArrayLike,
    sampler_logp: ArrayLike,
    advantages: ArrayLike,
    top_logp: ArrayLike,
    sampler_top_logp: ArrayLike,
    *,
    weight_min: ArrayLike | None = 0.5,
    weight_max: ArrayLike | None = 5.0,
) -> jax.Array:
    """Score centering (arXiv 2609.20807): −A (sg(w) x − the sampler's expectation of that).

    w is the ratio of the trainer's probability to the sampler's, and 0 outside the bounds. The
    expectation is exact over the sampler's `[rows, tokens, k]` likeliest tokens. All the others
    are taken to share one ratio.
    """

    def is_kept(trainers: ArrayLike, samplers: ArrayLike) -> jax.Array:
        ratio = jnp.divide(trainers, jnp.maximum(samplers, _LEAST_PROBABILITY))
        return ratio == jnp.clip(ratio, weight_min, weight_max)

    ratio = stop_gradient(importance_ratio(logp, sampler_logp))
    score = jnp.where(is_kept(ratio, 1.0), ratio, 0) * jnp.asarray(logp)

    is_known = jnp.minimum(top_logp, sampler_top_logp) > MASK_VALUE
    top_logp = jnp.where(is_known, top_logp, 0)
    p = stop_gradient(is_known * jnp.exp(top_logp))
    q = is_known * jnp.exp(sampler_top_logp)
    # The scores of all tokens, weighted by p, sum to 0. So the others' sum is minus these tokens'.
    is_tail_kept = is_kept(jnp.maximum(1 - p.sum(-1), 0), 1 - q.sum(-1))
    coefficient = p * is_kept(p, q) - p * is_tail_kept[..., None]
    expected = (coefficient * top_logp).sum(-1)
    return -_per_token(advantages, ratio) * (score - expected)


# What `algo.loss` may name.
LOSSES: dict[str, Callable[..., jax.Array]] = {
    "clipped": clipped_loss,
    "cispo": cispo_loss,
    "gspo": gspo_loss,
    "sapo": sapo_loss,
    "dppo": dppo_loss,
    "centered": centered_loss,
}


def value_loss(
    values: ArrayLike, old_values: ArrayLike, returns: ArrayLike, *, clip: ArrayLike | None = 0.2
) -> jax.Array:
    """PPO's critic: ½ max((V − R)², (clip(V, V_old − clip, V_old + clip) − R)²). Only V learns."""
    values, old, returns = map(jnp.asarray, (values, old_values, returns))
    chex.assert_equal_shape([values, old, returns])
    old, returns = stop_gradient((old, returns))
    near = values if clip is None else jnp.clip(values, old - clip, old + clip)
    plain, clipped = jnp.square(values - returns), jnp.square(near - returns)
    return jnp.where(clipped > plain, clipped, plain) / 2


def truncated_importance_weight(
    old_logp: ArrayLike, sampler_logp: ArrayLike, cap: ArrayLike = 2.0
) -> jax.Array:
    """sg(min(exp(o − s), cap)), which corrects for a sampler whose log-probs s are not quite o."""
    return stop_gradient(jnp.minimum(importance_ratio(old_logp, sampler_logp), cap))


def kl_penalty(logp: ArrayLike, ref_logp: ArrayLike, *, estimator: KLEstimator = "k2") -> jax.Array:
    """Estimates KL(policy ‖ reference) from d = x − q: k1 = d, k2 = d²/2, k3 = exp(−d) + d − 1.

    As a loss use k2, whose expected gradient is the KL's. As a measurement use k3.
    """
    d = _log_ratio(logp, ref_logp)
    if estimator == "k1":
        return d
    if estimator == "k2":
        return jnp.square(d) / 2
    if estimator == "k3":
        d = jnp.maximum(d, -_MAX_LOG_RATIO)
        return jnp.expm1(-d) + d
    raise ValueError(f"unknown KL estimator {estimator!r}: use 'k1', 'k2' or 'k3'")


def importance_ratio(logp: ArrayLike, old_logp: ArrayLike) -> jax.Array:
    """ρ, with its logarithm clamped so that it cannot overflow."""
    return jnp.exp(jnp.clip(_log_ratio(logp, old_logp), -_MAX_LOG_RATIO, _MAX_LOG_RATIO))


def _pessimistic(
    ratio: jax.Array, advantages: jax.Array, eps_low: ArrayLike, eps_high: ArrayLike
) -> jax.Array:
    clipped = jnp.clip(ratio, 1 - eps_low, 1 + eps_high)
    # A tie goes to the unclipped term, so that a token on the boundary keeps its whole gradient.
    return -advantages * jnp.where(advantages * clipped < advantages * ratio, clipped, ratio)


def _log_ratio(logp: ArrayLike, other: ArrayLike) -> jax.Array:
    logp, other = jnp.asarray(logp), jnp.asarray(other)
    chex.assert_rank(logp, 2)
    chex.assert_equal_shape([logp, other])
    return logp - stop_gradient(other)


def _per_token(advantages: ArrayLike, like: jax.Array) -> jax.Array:
    advantages = stop_gradient(jnp.asarray(advantages, like.dtype))
    chex.assert_rank(advantages, {1, 2})
    chex.assert_shape(advantages, like.shape[: advantages.ndim])
    return advantages[:, None] if advantages.ndim == 1 else advantages
