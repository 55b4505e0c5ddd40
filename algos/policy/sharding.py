"""Computing with matrices that `jax.shard_map` has spread over devices.

A device then sees a matrix that is smaller than its module declared, by some rows or columns.
Training has many tokens, so it gathers a layer's weights (FSDP, arXiv 2304.11277). Decoding has
few, so it leaves the weights where they are and moves the tokens instead (tensor parallelism).
Every function here also takes a matrix that the device holds whole.
"""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp

from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.matmul import linear, narrowed, rounded_linear

AXIS = "devices"  # of `jax.pmap` or `jax.shard_map`


def gather(weight: jax.Array, shape: tuple[int, ...], dtype: str) -> jax.Array:
    """Returns the whole matrix. Its gradient is summed over devices and scattered back.

    Shards travel in `dtype`.
    """
    for axis in range(2):
        if weight.shape[axis] < shape[axis]:
            weight = _all_gather(weight, axis, dtype)
    chex.assert_shape(weight, shape)
    return weight


def project(
    x: jax.Array, weight: jax.Array, features: int, compute: ComputeConfig, may_round: bool = False
) -> jax.Array:
    """Computes `x @ weight.T` for a weight whose whole has `features` rows.

    The result is float32. With `may_round`, an accelerator first rounds it as it does an operand.
    """
    tokens = x.reshape(-1, x.shape[-1])
    multiply: Callable[..., jax.Array] = linear
    if may_round and compute.keeps_rounded:
        tokens, multiply = tokens.astype(compute.dtype), rounded_linear
        if compute.is_decoding:
            # XLA on a GPU would merge products of the same tokens, by concatenating their weights.
            tokens, weight = jax.lax.optimization_barrier((tokens, weight))
    if compute.is_decoding and len(weight) < features:
        everyones = jax.lax.all_gather(tokens, AXIS, tiled=True)
        some_features = multiply(everyones, weight, compute.dtype)
        y = jax.lax.all_to_all(some_features, AXIS, 0, 1, tiled=True)
    else:
        whole = gather(weight, (features, x.shape[-1]), compute.dtype)
        y = multiply(tokens, whole, compute.dtype)
    return jnp.reshape(y, (*x.shape[:-1], features)).astype(x.dtype)


def look_up(table: jax.Array, index: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """Computes `table[index]` in float32, for a table whose whole has this shape."""
    if len(table) >= shape[0]:
        return gather(table, shape, "float32")[index].astype(jnp.float32)
    everyones = jax.lax.all_gather(index, AXIS, tiled=True)
    own_row = everyones - len(table) * jax.lax.axis_index(AXIS)
    is_here = (own_row >= 0) & (own_row < len(table))
    found = jnp.where(is_here[..., None], table[own_row].astype(jnp.float32), 0)
    return jnp.asarray(jax.lax.psum_scatter(found, AXIS, tiled=True))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _all_gather(shard: jax.Array, axis: int, dtype: str) -> jax.Array:
    # Automatic differentiation would round the gradient to `dtype` too.
    whole = jax.lax.all_gather(narrowed(shard, dtype), AXIS, axis=axis, tiled=True)
    return jnp.asarray(whole, shard.dtype)


def _forward(shard: jax.Array, axis: int, dtype: str) -> tuple[jax.Array, None]:
    return _all_gather(shard, axis, dtype), None


def _backward(axis: int, dtype: str, _: None, grad: jax.Array) -> tuple[jax.Array]:
    return (jax.lax.psum_scatter(grad, AXIS, scatter_dimension=axis, tiled=True),)


_all_gather.defvjp(_forward, _backward)
