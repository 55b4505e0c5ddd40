"""Log-probs of given tokens, without ever holding all their logits."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.matmul import matmul

_Scores = tuple[jax.Array, jax.Array]
_Saved = tuple[jax.Array, ...]


def token_logprobs(
    hidden: jax.Array,
    unembedding: jax.Array,
    tokens: jax.Array,
    count: jax.Array,
    compute: ComputeConfig,
    trains_entropy: bool = False,
) -> _Scores:
    """The log-prob of `tokens[i]` after `hidden[i]`, and the entropy there, for i < `count`.

    Logits are computed a chunk at a time and only up to `count`; later results mean nothing. For
    a temperature, divide `hidden` by it. The entropy carries a gradient only on request.
    """
    size = len(tokens)
    chex.assert_shape(hidden, (size, unembedding.shape[1]))
    chunk = min(2 * compute.tile, size)
    hidden = jnp.pad(hidden, [(0, -size % chunk), (0, 0)])
    tokens = jnp.pad(tokens, (0, -size % chunk))
    how = _Chunking(chunk, compute.dtype, trains_entropy)
    logp, entropy = _scores(how, hidden, unembedding, tokens, -(-count // chunk))
    return logp[:size], entropy[:size] if trains_entropy else jax.lax.stop_gradient(entropy[:size])


def other_logprobs(
    logp: jax.Array,
    hidden: jax.Array,
    unembedding: jax.Array,
    tokens: jax.Array,
    others: jax.Array,
    compute: ComputeConfig,
) -> jax.Array:
    """Computes the log-probs of `[M, k]` other tokens, from the `logp` of `tokens`."""
    ids = jnp.column_stack([tokens, others])
    logits = matmul("nd,nkd->nk", hidden, unembedding[ids], compute.dtype)
    return logp[:, None] + logits[:, 1:] - logits[:, :1]


def pool_stop_tokens(
    logp: jax.Array,
    hidden: jax.Array,
    unembedding: jax.Array,
    tokens: jax.Array,
    stop_ids: jax.Array,
    compute: ComputeConfig,
) -> jax.Array:
    """Replaces the log-prob of each stop token in `tokens` with that of stopping at any of them."""
    logits = matmul("nd,vd->nv", hidden, unembedding[stop_ids], compute.dtype)
    is_chosen = tokens[:, None] == stop_ids
    return logp - jax.nn.log_softmax(logits).sum(-1, where=is_chosen)


class _Chunking(NamedTuple):
    size: int  # tokens
    dtype: str
    trains_entropy: bool

    def read(self, x: jax.Array, chunk: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(x, chunk * self.size, self.size)

    def write(self, x: jax.Array, chunk: jax.Array, new: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(x, new, chunk * self.size, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scores(
    how: _Chunking, hidden: jax.Array, unembedding: jax.Array, tokens: jax.Array, chunks: jax.Array
) -> _Scores:
    return _forward(how, hidden, unembedding, tokens, chunks)[0]


def _forward(
    how: _Chunking, hidden: jax.Array, unembedding: jax.Array, tokens: jax.Array, chunks: jax.Array
) -> tuple[_Scores, _Saved]:
    table = unembedding.astype(how.dtype)

    def score(chunk: jax.Array, out: jax.Array) -> jax.Array:
        logits = matmul("nd,vd->nv", how.read(hidden, chunk), table, how.dtype)
        peak = logits.max(-1, keepdims=True)
        weights = jnp.exp(logits - peak)
        total = weights.sum(-1, keepdims=True)
        chosen = jnp.take_along_axis(logits, how.read(tokens, chunk)[:, None], -1)
        entropy = jnp.log(total) - (weights * (logits - peak)).sum(-1, keepdims=True) / total
        new = jnp.hstack([chosen - peak - jnp.log(total), entropy, peak + jnp.log(total)])
        return how.write(out, chunk, new)

    logp, entropy, log_total = jax.lax.fori_loop(0, chunks, score, jnp.zeros_like(hidden[:, :3])).T
    return (logp, entropy), (hidden, unembedding, tokens, chunks, log_total, entropy)


def _backward(
    how: _Chunking, saved: _Saved, cotangents: _Scores
) -> tuple[jax.Array, jax.Array, None, None]:
    hidden, unembedding, tokens, chunks, log_total, entropy = saved
    d_logp, d_entropy = cotangents
    table = unembedding.astype(how.dtype)

    def add(chunk: jax.Array, carry: _Scores) -> _Scores:
        d_hidden, d_unembedding = carry
        h = how.read(hidden, chunk)
        log_probs = matmul("nd,vd->nv", h, table, how.dtype) - how.read(log_total, chunk)[:, None]
        probs = jnp.exp(log_probs)
        chosen = jax.nn.one_hot(how.read(tokens, chunk), len(table), dtype=probs.dtype)
        d_logits = (chosen - probs) * how.read(d_logp, chunk)[:, None]
        if how.trains_entropy:  # dH/dz = −p (log p + H)
            surprise = log_probs + how.read(entropy, chunk)[:, None]
            d_logits -= probs * surprise * how.read(d_entropy, chunk)[:, None]
        d_hidden = how.write(d_hidden, chunk, matmul("nv,vd->nd", d_logits, table, how.dtype))
        return d_hidden, d_unembedding + matmul("nv,nd->vd", d_logits, h, how.dtype)

    start = jnp.zeros_like(hidden), jnp.zeros_like(table, jnp.float32)
    d_hidden, d_unembedding = jax.lax.fori_loop(0, chunks, add, start)
    return d_hidden, d_unembedding.astype(unembedding.dtype), None, None


_scores.defvjp(_forward, _backward)
