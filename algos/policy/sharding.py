"""Matrices whose rows are spread over devices, and the ways to compute with them.

Training has many tokens, so it gathers a layer's weights (FSDP, arXiv 2304.11277). Decoding has
few, so it leaves the weights where they are and moves the tokens instead (tensor parallelism).
Every function here also takes a plain array, which each device holds whole.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from turnax.algos.policy.matmul import linear, narrowed

AXIS = "devices"  # of `jax.pmap` or `jax.shard_map`


class Shard(struct.PyTreeNode):
    """One device's run of the rows of a matrix, or of each matrix in a stack of layers.

    The last runs are padded with zeros. Outside `pmap`, `data` has a first axis of this host's
    devices.
    """

    data: jax.Array  # [..., rows / count, columns]
    rows: int = struct.field(pytree_node=False)
    count: int = struct.field(pytree_node=False)  # of the devices that share the matrix


def is_shard(x: Any) -> bool:
    return isinstance(x, Shard)


def has_shards(tree: Any) -> bool:
    return any(map(is_shard, jax.tree.leaves(tree, is_leaf=is_shard)))


def gather(tree: Any, dtype: str = "float32") -> Any:
    """Whole matrices, rounded to `dtype`. Their gradients are summed over devices and scattered."""

    def whole(x: Any) -> Any:
        return _all_gather(x.data, dtype)[..., : x.rows, :] if is_shard(x) else x

    return jax.tree.map(whole, tree, is_leaf=is_shard)


def project(x: jax.Array, weight: jax.Array | Shard, dtype: str) -> jax.Array:
    """`x @ weight.T`. A shard multiplies every device's `x`, and each gets its own results back."""
    if not isinstance(weight, Shard):
        return linear(x, weight, dtype)
    part = linear(jax.lax.all_gather(x, AXIS, tiled=True), weight.data, dtype)
    return jnp.asarray(jax.lax.all_to_all(part, AXIS, 0, 1, tiled=True)[:, : weight.rows])


def look_up(table: jax.Array | Shard, index: jax.Array) -> jax.Array:
    """`table[index]`, in float32."""
    if not isinstance(table, Shard):
        return jnp.asarray(table)[index].astype(jnp.float32)
    size = len(table.data)
    index = jax.lax.all_gather(index, AXIS, tiled=True) - size * jax.lax.axis_index(AXIS)
    is_here = (index >= 0) & (index < size)
    found = jnp.where(is_here[:, None], table.data[index].astype(jnp.float32), 0)
    return jnp.asarray(jax.lax.psum_scatter(found, AXIS, tiled=True))


def sum_over_devices(grads: Any) -> Any:
    """A shard's gradient holds that sum already."""
    return jax.tree.map(
        lambda x: x if is_shard(x) else jax.lax.psum(x, AXIS), grads, is_leaf=is_shard
    )


def global_norm(tree: Any) -> jax.Array:
    def squared(x: Any) -> Any:
        own = optax.tree.norm(x, squared=True)
        return jax.lax.psum(own, AXIS) if is_shard(x) else own

    return jnp.sqrt(optax.tree.sum(jax.tree.map(squared, tree, is_leaf=is_shard)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _all_gather(data: jax.Array, dtype: str) -> jax.Array:
    # Automatic differentiation would round the gradient to `dtype` too.
    whole = jax.lax.all_gather(narrowed(data, dtype), AXIS, axis=data.ndim - 2, tiled=True)
    return jnp.asarray(whole, data.dtype)


def _scatter(dtype: str, _: None, grad: jax.Array) -> tuple[jax.Array]:
    return (jax.lax.psum_scatter(grad, AXIS, scatter_dimension=grad.ndim - 2, tiled=True),)


_all_gather.defvjp(lambda data, dtype: (_all_gather(data, dtype), None), _scatter)
