"""Attention's cache on an accelerator, in which every context has a row of its own.

Positions are the first axis, so the start of all the rows is one piece of memory. A decoding pass
multiplies by that piece where it lies, with no gather and no loop. Position t of row r is the slot
t R + r.

In the einsums, q counts a block's tokens times the query heads of one key-value head.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.inputs import View
from turnax.algos.policy.kv_pool import KV, as_numbers, empty_pool, stored_like
from turnax.algos.policy.matmul import matmul
from turnax.algos.policy.pooled_attention import by_kv_head, by_query_head, masked, prefix_scores


class RowKV(NamedTuple):
    """One layer's keys and values, `[T, R, G, E]` each."""

    keys: jax.Array
    values: jax.Array


def empty_rows(shape: tuple[int, ...], compute: ComputeConfig) -> RowKV:
    """Where arrays in bfloat16 are not native, it holds their bits, as a pool does."""
    if compute.keeps_rounded:
        return RowKV(jnp.zeros(shape, compute.dtype), jnp.zeros(shape, compute.dtype))
    return RowKV(*empty_pool(shape, compute.dtype))


def written_in_rows(cache: RowKV, slots: jax.Array, keys: jax.Array, values: jax.Array) -> RowKV:
    """Returns the cache with `[B, Q, G, E]` keys and values in those `[B, Q]` slots that exist."""

    def write(old: jax.Array, new: jax.Array) -> jax.Array:
        return _by_slot(old).at[slots].set(stored_like(old, new)).reshape(old.shape)

    return RowKV(write(cache.keys, keys), write(cache.values, values))


def attend_rows(
    queries: jax.Array, cache: RowKV, view: View, prefix: KV | None, compute: ComputeConfig
) -> jax.Array:
    """`[B, Q, H, E]` queries attend to the first K positions of their rows, and to the prefix."""
    length = view.visible.shape[-1]
    if view.slots is None:
        keys, values = (as_numbers(x[:length]) for x in cache)
    else:
        keys, values = (as_numbers(_by_slot(x)[view.slots.T]) for x in cache)
    q = by_kv_head(queries * queries.shape[-1] ** -0.5, keys.shape[2])

    scores = matmul("bgqe,kbge->bgqk", q.swapaxes(0, 1), keys, compute.dtype)
    parts = [(masked(scores, view.visible[:, None]), values, "kbge")]
    if prefix is not None:
        parts.append((prefix_scores(compute, q, prefix, view).swapaxes(0, 1), prefix.values, "gke"))

    # One softmax over both parts. To join their scores would copy them twice.
    peak = functools.reduce(jnp.maximum, [x.max(-1, keepdims=True) for x, _, _ in parts])
    out, total = jnp.zeros(()), jnp.zeros(())
    for own_scores, own_values, axes in parts:
        weights = jnp.exp(own_scores - peak)
        out += matmul(f"bgqk,{axes}->bgqe", weights, own_values, compute.dtype)
        total += weights.sum(-1, keepdims=True)
    return by_query_head((out / total).swapaxes(0, 1), queries.shape)


def _by_slot(x: jax.Array) -> jax.Array:
    return x.reshape(-1, *x.shape[2:])
