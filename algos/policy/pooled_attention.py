"""Attention over a pool of keys, for prefill, decoding and training alike.

Keys and values live in one flat pool of slots. Queries come in blocks, and each block lists the
slots it may read. Rows with a common history list the same slots, so that history is computed and
stored once. The list is read a chunk at a time, only as far as it is in use, with a running
softmax (arXiv 2205.14135): cost follows the real lengths while shapes stay fixed. The prefix that
all rows share starts that softmax, in matmuls that span blocks and copy none of its keys.

In the einsums, q counts a block's tokens times the query heads of one key-value head.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from turnax.algos.policy.compute import MASK_VALUE, SAVED, ComputeConfig
from turnax.algos.policy.inputs import View
from turnax.algos.policy.kv_pool import KV, as_numbers
from turnax.algos.policy.matmul import matmul


def attend_pooled(
    queries: jax.Array, pool: KV, view: View, prefix: KV | None, compute: ComputeConfig
) -> jax.Array:
    """`[B, Q, H, E]` queries attend to their view of the pool, and to the prefix."""
    q = by_kv_head(queries * queries.shape[-1] ** -0.5, len(pool.keys))
    return by_query_head(_attend(compute, q, pool, view, prefix), queries.shape)


def by_kv_head(queries: jax.Array, kv_heads: int) -> jax.Array:
    """Turns `[B, Q, H, E]` into `[g, b, q, e]`, so that one matmul serves a key head's queries."""
    blocks, tokens, _, head_dim = queries.shape
    grouped = queries.reshape(blocks, tokens, kv_heads, -1, head_dim).transpose(2, 0, 3, 1, 4)
    return grouped.reshape(kv_heads, blocks, -1, head_dim)


def by_query_head(out: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Undoes `by_kv_head`, for queries of this shape."""
    blocks, tokens, _, head_dim = shape
    grouped = out.reshape(len(out), blocks, -1, tokens, head_dim)
    return grouped.transpose(1, 3, 0, 2, 4).reshape(shape)


def masked(scores: jax.Array, visible: jax.Array) -> jax.Array:
    """Masks `[..., q, k]` scores by what each token sees, which is `[..., Q, K]`."""
    heads_per_key = scores.shape[-2] // visible.shape[-2]
    return jnp.where(jnp.tile(visible, (heads_per_key, 1)), scores, MASK_VALUE)


def prefix_scores(compute: ComputeConfig, q: jax.Array, prefix: KV, view: View) -> jax.Array:
    scores = matmul("gbqe,gke->gbqk", q, prefix.keys, compute.dtype)
    if view.prefix_start is None:
        return scores
    return masked(scores, jnp.arange(scores.shape[-1]) >= view.prefix_start[..., None])


class _Softmax(NamedTuple):
    """Over the keys so far, with weights relative to the highest score."""

    out: jax.Array  # [..., E]
    total: jax.Array  # [..., 1]
    peak: jax.Array  # [..., 1]


_Saved = tuple[jax.Array, KV, View, KV | None, jax.Array, jax.Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    compute: ComputeConfig, q: jax.Array, pool: KV, view: View, prefix: KV | None
) -> jax.Array:
    # A loop of data-dependent length has no automatic transpose.
    return _forward(compute, q, pool, view, prefix)[0]


def _forward(
    compute: ComputeConfig, q: jax.Array, pool: KV, view: View, prefix: KV | None
) -> tuple[jax.Array, _Saved]:
    def add(softmax: _Softmax, scores: jax.Array, values: jax.Array) -> _Softmax:
        peak = jnp.maximum(softmax.peak, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - peak), jnp.exp(softmax.peak - peak)
        out = softmax.out * fade + matmul(
            f"gbqk,{_axes(values)}->gbqe", weights, values, compute.dtype
        )
        return _Softmax(out, softmax.total * fade + weights.sum(-1, keepdims=True), peak)

    def piece(_: None, view: View, q: jax.Array) -> tuple[None, tuple[jax.Array, jax.Array]]:
        def add_chunk(chunk: jax.Array, softmax: _Softmax) -> _Softmax:
            kv, scores = _load_chunk(compute, q, pool, view, chunk)
            return add(softmax, scores, kv.values)

        ones = jnp.ones_like(q[..., :1])
        softmax = _Softmax(jnp.zeros_like(q), ones, ones * MASK_VALUE)
        if prefix is not None:
            softmax = add(softmax, prefix_scores(compute, q, prefix, view), prefix.values)
        out, total, peak = _over_chunks(view, add_chunk, softmax)
        return None, (out / total, peak + jnp.log(total))

    out, log_total = (
        checkpoint_name(x, SAVED) for x in _over_pieces(compute, piece, None, view, q)[1]
    )
    return out, (q, pool, view, prefix, out, log_total)


def _backward(compute: ComputeConfig, saved: _Saved, d_out: jax.Array) -> tuple[Any, ...]:
    q, pool, view, prefix, out, log_total = saved
    dot = functools.partial(matmul, dtype=compute.dtype)

    def piece(
        totals: tuple[KV, KV | None], view: View, queries: tuple[jax.Array, ...]
    ) -> tuple[tuple[KV, KV | None], jax.Array]:
        (d_pool, d_prefix), (q, d_out, log_total, offset) = totals, queries

        def back(scores: jax.Array, kv: KV) -> tuple[jax.Array, jax.Array, jax.Array]:
            weights, axes = jnp.exp(scores - log_total), _axes(kv.keys)
            d_scores = weights * (dot(f"gbqe,{axes}->gbqk", d_out, kv.values) - offset)
            return weights, d_scores, dot(f"gbqk,{axes}->gbqe", d_scores, kv.keys)

        def add_chunk(chunk: jax.Array, carry: tuple[jax.Array, KV]) -> tuple[jax.Array, KV]:
            kv, scores = _load_chunk(compute, q, pool, view, chunk)
            weights, d_scores, d_q = back(scores, kv)
            new = KV(dot("gbqk,gbqe->gbke", d_scores, q), dot("gbqk,gbqe->gbke", weights, d_out))
            index = _by_head(pool, view.slots[chunk])
            return carry[0] + d_q, jax.tree.map(lambda x, y: x.at[index].add(y), carry[1], new)

        d_q = jnp.zeros_like(q)
        if prefix is not None:
            weights, d_scores, d_q = back(prefix_scores(compute, q, prefix, view), prefix)
            # As [g, e, k], so that the queries are transposed and not the far larger scores.
            new = KV(dot("gbqe,gbqk->gek", q, d_scores), dot("gbqe,gbqk->gek", d_out, weights))
            d_prefix = jax.tree.map(jnp.add, d_prefix, new)
        d_q, d_pool = _over_chunks(view, add_chunk, (d_q, d_pool))
        return (d_pool, d_prefix), d_q

    transposed = functools.partial(jax.tree.map, lambda x: x.swapaxes(1, 2))
    zeros = jax.tree.map(jnp.zeros_like, (pool, transposed(prefix)))
    queries = q, d_out, log_total, (d_out * out).sum(-1, keepdims=True)
    (d_pool, d_prefix), d_q = _over_pieces(compute, piece, zeros, view, queries)
    return d_q, d_pool, None, transposed(d_prefix)


_attend.defvjp(_forward, _backward)


def _axes(x: jax.Array) -> str:
    """Names the axes of a prefix's keys or values, or of a chunk's."""
    return "gke" if x.ndim == 3 else "gbke"


def _by_head(pool: KV, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An index for `pool[:, slots]`. With a slice, XLA would gather heads last and transpose."""
    return jnp.arange(len(pool.keys))[:, None, None], slots


def _load_chunk(
    compute: ComputeConfig, q: jax.Array, pool: KV, view: View, chunk: jax.Array
) -> tuple[KV, jax.Array]:
    """One chunk's keys and values, as `[g, b, k, e]`, and their scores."""
    index = _by_head(pool, view.slots[chunk])
    kv = KV(*(as_numbers(x.at[index].get(mode="promise_in_bounds")) for x in pool))
    scores = matmul("gbqe,gbke->gbqk", q, kv.keys, compute.dtype)
    return kv, masked(scores, view.visible[chunk])


def _over_chunks(view: View, add: Callable[[Any, Any], Any], start: Any) -> Any:
    if len(view.slots) == 1:
        return add(0, start)
    return jax.lax.fori_loop(0, _reach(view.visible.any((1, 2, 3))), add, start)


def _over_pieces(
    compute: ComputeConfig, step: Callable[..., Any], carry: Any, view: View, queries: Any
) -> Any:
    """Scans `step(carry, view in chunks, queries)` over a few blocks of `[g, b, q, ...]` at a time.

    Their scores then stay in cache. Blocks of like length go together, so short ones stop early.
    """
    kv_heads, blocks, q, head_dim = jax.tree.leaves(queries)[0].shape
    by_scores = 8 * compute.tile // q
    by_keys = 48 * compute.tile // (kv_heads * head_dim)
    most = max(min(by_scores, by_keys), 1)

    def run(carry: Any, view: View, queries: Any) -> Any:
        slots = _in_chunks(view.slots, 1, compute.tile)
        visible = _in_chunks(view.visible, 2, compute.tile)
        return step(carry, view._replace(slots=slots, visible=visible), queries)

    if blocks <= most:
        return run(carry, view, queries)
    order = jnp.argsort(_reach(view.visible.any(1)))
    pieces = (
        jax.tree.map(lambda x: _in_chunks(x[order], 0, most), view),
        jax.tree.map(lambda x: _in_chunks(x[:, order], 1, most), queries),
    )
    carry, results = jax.lax.scan(lambda carry, piece: run(carry, *piece), carry, pieces)
    place = jnp.argsort(order)
    return carry, jax.tree.map(
        lambda x: x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])[:, place], results
    )


def _reach(used: jax.Array) -> jax.Array:
    """How far along the last axis anything is used."""
    return jnp.max(used * jnp.arange(1, used.shape[-1] + 1), axis=-1)


def _in_chunks(x: jax.Array, axis: int, most: int) -> jax.Array:
    """Cuts an axis into equal chunks, padded with zeros, which a new first axis counts."""
    chunks = -(-x.shape[axis] // most)
    x = jnp.pad(x, [(0, -n % chunks if i == axis else 0) for i, n in enumerate(x.shape)])
    return jnp.moveaxis(x.reshape(*x.shape[:axis], chunks, -1, *x.shape[axis + 1 :]), axis, 0)
