"""Log-probs of given tokens, without ever holding all their logits."""

import functools

import jax
import jax.numpy as jnp

from turnax.algos.policy.architecture import Arithmetic
from turnax.algos.policy.products import product

_Scores = tuple[jax.Array, jax.Array]
_Saved = tuple[jax.Array, ...]


def token_logprobs(
    hidden: jax.Array, unembedding: jax.Array, tokens: jax.Array, count: jax.Array, how: Arithmetic
) -> _Scores:
    """The log-prob of `tokens[i]` after `hidden[i]`, and the entropy there, for i < `count`.

    Logits are computed a chunk at a time and only up to `count`; later results mean nothing. For
    a temperature, divide `hidden` by it. The entropy carries no gradient.
    """
    size = len(tokens)
    extra = -size % _chunk_size(how)
    padded = jnp.pad(hidden, [(0, extra), (0, 0)]), unembedding, jnp.pad(tokens, (0, extra))
    logp, entropy = _scores(how, *padded, -(-count // _chunk_size(how)))
    return logp[:size], jax.lax.stop_gradient(entropy[:size])


def _chunk_size(how: Arithmetic) -> int:
    return 2 * how.tile


def _slice(how: Arithmetic, x: jax.Array, chunk: jax.Array) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(x, chunk * _chunk_size(how), _chunk_size(how))


def _forward(
    how: Arithmetic, hidden: jax.Array, unembedding: jax.Array, tokens: jax.Array, chunks: jax.Array
) -> tuple[_Scores, _Saved]:
    table = unembedding.astype(how.dtype)

    def score(chunk: jax.Array, out: jax.Array) -> jax.Array:
        logits = product("nd,vd->nv", _slice(how, hidden, chunk), table, how.dtype)
        peak = logits.max(-1, keepdims=True)
        weights = jnp.exp(logits - peak)
        total = weights.sum(-1, keepdims=True)
        chosen = jnp.take_along_axis(logits, _slice(how, tokens, chunk)[:, None], -1)
        entropy = jnp.log(total) - (weights * (logits - peak)).sum(-1, keepdims=True) / total
        new = jnp.hstack([chosen - peak - jnp.log(total), entropy, peak + jnp.log(total)])
        return jax.lax.dynamic_update_slice_in_dim(out, new, chunk * _chunk_size(how), 0)

    start = jnp.zeros_like(hidden[:, :3])
    logp, entropy, log_total = jax.lax.fori_loop(0, chunks, score, start).T
    return (logp, entropy), (hidden, table, tokens, chunks, log_total)


def _backward(
    how: Arithmetic, saved: _Saved, cotangents: _Scores
) -> tuple[jax.Array, jax.Array, None, None]:
    hidden, table, tokens, chunks, log_total = saved

    def add(chunk: jax.Array, carry: _Scores) -> _Scores:
        d_hidden, d_unembedding = carry
        h = _slice(how, hidden, chunk)
        logits = product("nd,vd->nv", h, table, how.dtype)
        probs = jnp.exp(logits - _slice(how, log_total, chunk)[:, None])
        chosen = jax.nn.one_hot(_slice(how, tokens, chunk), len(table), dtype=probs.dtype)
        d_logits = (chosen - probs) * _slice(how, cotangents[0], chunk)[:, None]
        d_hidden = jax.lax.dynamic_update_slice_in_dim(
            d_hidden, product("nv,vd->nd", d_logits, table, how.dtype), chunk * _chunk_size(how), 0
        )
        return d_hidden, d_unembedding + product("nv,nd->vd", d_logits, h, how.dtype)

    start = jnp.zeros_like(hidden), jnp.zeros_like(table, jnp.float32)
    d_hidden, d_unembedding = jax.lax.fori_loop(0, chunks, add, start)
    return d_hidden, d_unembedding, None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scores(
    how: Arithmetic, hidden: jax.Array, unembedding: jax.Array, tokens: jax.Array, chunks: jax.Array
) -> _Scores:
    return _forward(how, hidden, unembedding, tokens, chunks)[0]


_scores.defvjp(_forward, _backward)
