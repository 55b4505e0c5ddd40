"""Log-probs of given tokens, without ever holding all their logits."""

import functools

import jax
import jax.numpy as jnp

from turnax.algos.policy.architecture import ComputeConfig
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
    extra = -size % _chunk_size(compute)
    padded = jnp.pad(hidden, [(0, extra), (0, 0)]), unembedding, jnp.pad(tokens, (0, extra))
    logp, entropy = _scores(compute, trains_entropy, *padded, -(-count // _chunk_size(compute)))
    return logp[:size], entropy[:size] if trains_entropy else jax.lax.stop_gradient(entropy[:size])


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


def _chunk_size(compute: ComputeConfig) -> int:
    return 2 * compute.tile


def _slice(compute: ComputeConfig, x: jax.Array, chunk: jax.Array) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(x, chunk * _chunk_size(compute), _chunk_size(compute))


def _forward(
    compute: ComputeConfig,
    trains_entropy: bool,
    hidden: jax.Array,
    unembedding: jax.Array,
    tokens: jax.Array,
    chunks: jax.Array,
) -> tuple[_Scores, _Saved]:
    table = unembedding.astype(compute.dtype)

    def score(chunk: jax.Array, out: jax.Array) -> jax.Array:
        logits = matmul("nd,vd->nv", _slice(compute, hidden, chunk), table, compute.dtype)
        peak = logits.max(-1, keepdims=True)
        weights = jnp.exp(logits - peak)
        total = weights.sum(-1, keepdims=True)
        chosen = jnp.take_along_axis(logits, _slice(compute, tokens, chunk)[:, None], -1)
        entropy = jnp.log(total) - (weights * (logits - peak)).sum(-1, keepdims=True) / total
        new = jnp.hstack([chosen - peak - jnp.log(total), entropy, peak + jnp.log(total)])
        return jax.lax.dynamic_update_slice_in_dim(out, new, chunk * _chunk_size(compute), 0)

    start = jnp.zeros_like(hidden[:, :3])
    logp, entropy, log_total = jax.lax.fori_loop(0, chunks, score, start).T
    return (logp, entropy), (hidden, unembedding, tokens, chunks, log_total, entropy)


def _backward(
    compute: ComputeConfig, trains_entropy: bool, saved: _Saved, cotangents: _Scores
) -> tuple[jax.Array, jax.Array, None, None]:
    hidden, unembedding, tokens, chunks, log_total, entropy = saved
    table = unembedding.astype(compute.dtype)

    def add(chunk: jax.Array, carry: _Scores) -> _Scores:
        d_hidden, d_unembedding = carry
        h = _slice(compute, hidden, chunk)
        logits = matmul("nd,vd->nv", h, table, compute.dtype)
        probs = jnp.exp(log_probs := logits - _slice(compute, log_total, chunk)[:, None])
        chosen = jax.nn.one_hot(_slice(compute, tokens, chunk), len(table), dtype=probs.dtype)
        d_logits = (chosen - probs) * _slice(compute, cotangents[0], chunk)[:, None]
        if trains_entropy:  # dH/dz = −p (log p + H)
            surprise = log_probs + _slice(compute, entropy, chunk)[:, None]
            d_logits -= probs * surprise * _slice(compute, cotangents[1], chunk)[:, None]
        d_hidden = jax.lax.dynamic_update_slice_in_dim(
            d_hidden,
            matmul("nv,vd->nd", d_logits, table, compute.dtype),
            chunk * _chunk_size(compute),
            0,
        )
        return d_hidden, d_unembedding + matmul("nv,nd->vd", d_logits, h, compute.dtype)

    start = jnp.zeros_like(hidden), jnp.zeros_like(table, jnp.float32)
    d_hidden, d_unembedding = jax.lax.fori_loop(0, chunks, add, start)
    return d_hidden, d_unembedding.astype(unembedding.dtype), None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _scores(
    compute: ComputeConfig,
    trains_entropy: bool,
    hidden: jax.Array,
    unembedding: jax.Array,
    tokens: jax.Array,
    chunks: jax.Array,
) -> _Scores:
    return _forward(compute, trains_entropy, hidden, unembedding, tokens, chunks)[0]


_scores.defvjp(_forward, _backward)
