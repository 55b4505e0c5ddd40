"""Drawing tokens, with randomness that depends on the episode and not on its batch."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from turnax.algos.policy.details import BLANK, TOP_IDS, TOP_LOGP, Details


def turn_noise(keys: jax.Array, turns: ArrayLike, tokens: int) -> jax.Array:
    """The `[episodes, tokens]` uniform numbers from which each episode's turn is sampled."""
    keys = jax.vmap(jax.random.fold_in)(keys, jnp.broadcast_to(turns, keys.shape))
    return jax.vmap(lambda key: jax.random.uniform(key, (tokens,)))(keys)


def sample(
    logits: jax.Array, noise: jax.Array, temperature: ArrayLike, rows: ArrayLike | None = None
) -> tuple[jax.Array, jax.Array]:
    """Draws a token by inverting a CDF at each number of `noise`, and gives its log-prob.

    Draw i is from `logits[rows[i]]`, or by default from `logits[i]`. The temperature may be one for
    each row of `logits`. At 0 it takes the most likely token, and gives its log-prob at 1.
    """
    rows = jnp.arange(len(logits)) if rows is None else rows
    temperature = jnp.broadcast_to(temperature, len(logits))
    greedy, divisor = temperature[rows] == 0, jnp.where(temperature == 0, 1, temperature)
    logits = (logits - logits.max(-1, keepdims=True)) / divisor[:, None]
    # First a bucket of tokens, then one within it: two short running sums are faster than one
    # over the vocabulary, and do not round a rare token's share away.
    width = 2 ** (logits.shape[1].bit_length() // 2)
    padded = jnp.pad(logits, [(0, 0), (0, -logits.shape[1] % width)], constant_values=-jnp.inf)
    buckets = padded.reshape(len(logits), -1, width)
    sums = jnp.exp(buckets).sum(-1)[rows]
    bucket, noise = _pick(sums, noise)
    bucket = jnp.where(greedy, buckets.max(-1).argmax(-1)[rows], bucket)
    within = buckets[rows, bucket]
    place = jnp.where(greedy, within.argmax(-1), _pick(jnp.exp(within), noise)[0])
    return bucket * width + place, within[jnp.arange(len(place)), place] - jnp.log(sums.sum(-1))


def top_tokens(logits: jax.Array, temperature: ArrayLike, count: int) -> Details:
    """Reports the likeliest tokens of each row of `logits`, with log-probs as `sample` has them."""
    if not count:
        return {}
    temperature = jnp.broadcast_to(temperature, len(logits))
    logp = jax.nn.log_softmax(logits / jnp.where(temperature == 0, 1, temperature)[:, None])
    top_logp, ids = jax.lax.top_k(logp, min(count, logits.shape[1]))
    return {TOP_IDS: ids, TOP_LOGP: top_logp}


def no_top_tokens(shape: tuple[int, ...], count: int, vocabulary: int) -> Details:
    """Makes room for what `top_tokens` reports of this many draws."""
    names = (TOP_IDS, TOP_LOGP) if count else ()
    return {name: jnp.full((*shape, min(count, vocabulary)), BLANK[name]) for name in names}


def _pick(weights: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The entry that `noise` falls in, never one of weight 0, and how far into it."""
    ends = weights.cumsum(-1)
    past = noise[:, None] * ends[:, -1:] - (ends - weights)
    index = jnp.where((past >= 0) & (weights > 0), jnp.arange(weights.shape[1]), 0).max(-1)
    return index, (past / weights)[jnp.arange(len(weights)), index]
