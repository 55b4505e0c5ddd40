"""Attention over a pool of keys, for prefill, decoding and training alike.

Keys and values live in one flat pool of slots. Queries come in blocks, and each block lists the
slots it may read. Rows with a common history list the same slots, so that history is computed and
stored once. The list is read a chunk at a time, only as far as it is in use, with a running
softmax (arXiv 2205.14135): cost follows the real lengths while shapes stay fixed. The prefix that
all rows share starts that softmax, in products that span blocks and copy none of its keys.

Axes: h key-value heads, b blocks, q queries of a block (tokens × heads per key head), n queries of
several blocks, k keys, d head dimension.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from turnax.algos.policy.architecture import Arithmetic
from turnax.algos.policy.products import product

SAVED = "saved"  # the name under which results are kept for the backward pass
_HIDDEN = -1e30  # finite, so that a query which sees nothing gives numbers and not NaN


class KV(NamedTuple):
    """Keys and values, `[kv_heads, slots, head_dim]` for one layer."""

    keys: jax.Array
    values: jax.Array


class View(NamedTuple):
    """What each block of queries reads."""

    slots: jax.Array  # [blocks, K]
    visible: jax.Array  # [blocks, tokens, K]


def attend(
    queries: jax.Array, pool: KV, view: View, prefix: KV | None, how: Arithmetic
) -> jax.Array:
    """`[blocks, tokens, heads, d]` queries attend to their view of the pool and to all `prefix`."""
    blocks, tokens, _, d = queries.shape
    kv_heads = len(pool.keys)
    q = (queries * d**-0.5).reshape(blocks, tokens, kv_heads, -1, d).transpose(2, 0, 3, 1, 4)
    view = View(*(_in_chunks(x, x.ndim - 1, how.tile) for x in view))
    out = _attend(how, q.reshape(kv_heads, blocks, -1, d), pool, view, prefix)
    return out.reshape(q.shape).transpose(1, 3, 0, 2, 4).reshape(queries.shape)


class _Softmax(NamedTuple):
    """Over the keys so far, with weights relative to the highest score."""

    out: jax.Array  # [..., d]
    total: jax.Array  # [..., 1]
    peak: jax.Array  # [..., 1]


class _Queries(NamedTuple):
    """What the backward pass knows of each query."""

    q: jax.Array
    d_out: jax.Array
    log_total: jax.Array
    offset: jax.Array


_Saved = tuple[jax.Array, KV, View, KV | None, jax.Array, jax.Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(how: Arithmetic, q: jax.Array, pool: KV, view: View, prefix: KV | None) -> jax.Array:
    # A loop of data-dependent length has no automatic transpose.
    return _forward(how, q, pool, view, prefix)[0]


def _forward(
    how: Arithmetic, q: jax.Array, pool: KV, view: View, prefix: KV | None
) -> tuple[jax.Array, _Saved]:
    def add(softmax: _Softmax, scores: jax.Array, values: jax.Array, spec: str) -> _Softmax:
        peak = jnp.maximum(softmax.peak, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - peak), jnp.exp(softmax.peak - peak)
        out = softmax.out * fade + product(spec, weights, values, how.dtype)
        return _Softmax(out, softmax.total * fade + weights.sum(-1, keepdims=True), peak)

    def add_prefix(kv: KV, q: jax.Array) -> tuple[KV, _Softmax]:
        scores = product("hnd,hkd->hnk", q, kv.keys, how.dtype)
        return kv, add(_no_keys(q), scores, kv.values, "hnk,hkd->hnd")

    def add_chunk(chunk: jax.Array, softmax: _Softmax) -> _Softmax:
        kv, scores = _read(how, q, pool, view, chunk)
        return add(softmax, scores, kv.values, "hbqk,hbkd->hbqd")

    start = _no_keys(q) if prefix is None else _scan_queries(how, add_prefix, prefix, q)[1]
    out, total, peak = _over_chunks(view, add_chunk, start)
    out, log_total = (checkpoint_name(x, SAVED) for x in (out / total, peak + jnp.log(total)))
    return out, (q, pool, view, prefix, out, log_total)


def _backward(how: Arithmetic, saved: _Saved, d_out: jax.Array) -> tuple[Any, ...]:
    q, pool, view, prefix, out, log_total = saved
    queries = _Queries(q, d_out, log_total, (d_out * out).sum(-1, keepdims=True))
    dot = functools.partial(product, dtype=how.dtype)

    def add_prefix(d_prefix: KV, x: _Queries) -> tuple[KV, jax.Array]:
        assert prefix is not None
        weights = jnp.exp(dot("hnd,hkd->hnk", x.q, prefix.keys) - x.log_total)
        d_scores = weights * (dot("hnd,hkd->hnk", x.d_out, prefix.values) - x.offset)
        # As [h, d, k], so that the queries are transposed and not the far larger scores.
        new = KV(dot("hnd,hnk->hdk", x.q, d_scores), dot("hnd,hnk->hdk", x.d_out, weights))
        return jax.tree.map(jnp.add, d_prefix, new), dot("hnk,hkd->hnd", d_scores, prefix.keys)

    def add_chunk(chunk: jax.Array, carry: tuple[jax.Array, KV]) -> tuple[jax.Array, KV]:
        (d_q, d_pool), (kv, scores) = carry, _read(how, q, pool, view, chunk)
        weights = jnp.exp(scores - log_total)
        d_scores = weights * (dot("hbqd,hbkd->hbqk", d_out, kv.values) - queries.offset)
        new = KV(dot("hbqk,hbqd->hbkd", d_scores, q), dot("hbqk,hbqd->hbkd", weights, d_out))
        d_pool = jax.tree.map(lambda x, y: x.at[:, view.slots[chunk]].add(y), d_pool, new)
        return d_q + dot("hbqk,hbkd->hbqd", d_scores, kv.keys), d_pool

    d_q, d_prefix = jnp.zeros_like(q), None
    if prefix is not None:
        zeros = KV(*(jnp.zeros_like(x.swapaxes(1, 2)) for x in prefix))
        transposed, d_q = _scan_queries(how, add_prefix, zeros, queries)
        d_prefix = KV(*(x.swapaxes(1, 2) for x in transposed))
    d_q, d_pool = _over_chunks(view, add_chunk, (d_q, jax.tree.map(jnp.zeros_like, pool)))
    return d_q, d_pool, None, d_prefix


_attend.defvjp(_forward, _backward)


def _no_keys(q: jax.Array) -> _Softmax:
    ones = jnp.ones_like(q[..., :1])
    return _Softmax(jnp.zeros_like(q), ones, ones * _HIDDEN)


def _read(
    how: Arithmetic, q: jax.Array, pool: KV, view: View, chunk: jax.Array
) -> tuple[KV, jax.Array]:
    """One chunk's keys and values, as `[h, b, k, d]`, and their scores."""
    kv = KV(*(x.at[:, view.slots[chunk]].get(mode="promise_in_bounds") for x in pool))
    visible = jnp.tile(view.visible[chunk], (1, q.shape[2] // view.visible.shape[2], 1))
    return kv, jnp.where(visible, product("hbqd,hbkd->hbqk", q, kv.keys, how.dtype), _HIDDEN)


def _over_chunks(view: View, add: Callable[[Any, Any], Any], start: Any) -> Any:
    if len(view.slots) == 1:
        return add(0, start)
    used = view.visible.any((1, 2, 3))
    return jax.lax.fori_loop(0, jnp.max(used * jnp.arange(1, len(used) + 1)), add, start)


def _scan_queries(how: Arithmetic, step: Callable[..., Any], carry: Any, queries: Any) -> Any:
    """Scans over `[h, b, q, ...]` arrays in `[h, n, ...]` pieces, whose scores stay in cache."""
    h, b, q, _ = jax.tree.leaves(queries)[0].shape
    pieces = jax.tree.map(lambda x: _in_chunks(x.reshape(h, b * q, -1), 1, 8 * how.tile), queries)
    carry, results = jax.lax.scan(step, carry, pieces)

    def whole(x: jax.Array) -> jax.Array:
        return x.swapaxes(0, 1).reshape(h, -1, x.shape[-1])[:, : b * q].reshape(h, b, q, -1)

    return carry, jax.tree.map(whole, results)


def _in_chunks(x: jax.Array, axis: int, most: int) -> jax.Array:
    """Cuts an axis into equal chunks, padded with zeros, which a new first axis counts."""
    chunks = -(-x.shape[axis] // most)
    x = jnp.pad(x, [(0, -n % chunks if i == axis else 0) for i, n in enumerate(x.shape)])
    return jnp.moveaxis(x.reshape(*x.shape[:axis], chunks, -1, *x.shape[axis + 1 :]), axis, 0)
