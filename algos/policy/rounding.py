"""Rounds the weights once for all of an update's micro-batches.

Matmuls then read the rounded copy, while the gradient still goes to the weight, in its own dtype.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from turnax.algos.policy.compute import ComputeConfig

_COLLECTIONS = "params", "lora"


def rounded_copies(variables: dict[str, Any], compute: ComputeConfig) -> dict[str, Any]:
    """Returns the collections to bind beside these variables. On a CPU there are none."""
    if not compute.keeps_rounded:
        return {}
    copies = {}
    for (collection, *path), weight in flatten_dict(variables).items():
        if collection in _COLLECTIONS and _needs_rounding(path, weight, compute.dtype):
            copy = jax.tree.map(lambda x: x.astype(compute.dtype), jax.lax.stop_gradient(weight))
            copies[_of_copies(collection), *path] = copy
    return dict(unflatten_dict(copies))


def as_multiplied(module: nn.Module, collection: str, name: str, weight: Any) -> jax.Array:
    """Returns a module's matrix, with the values of its rounded copy if it has one."""
    if not module.has_variable(_of_copies(collection), name):
        return jnp.asarray(weight)
    return _standing_in(weight, module.get_variable(_of_copies(collection), name))


def _of_copies(collection: str) -> str:
    return f"rounded_{collection}"


def _needs_rounding(path: list[str], weight: Any, dtype: str) -> bool:
    first = jax.tree.leaves(weight)[0]
    is_stack = path[0] == "layers" and not isinstance(weight, list)
    return bool(first.ndim - is_stack > 1 and first.dtype.itemsize > jnp.dtype(dtype).itemsize)


@jax.custom_jvp
def _standing_in(weight: jax.Array, copy: jax.Array) -> jax.Array:
    # XLA drops this conversion together with the matmul's, which undoes it.
    return copy.astype(weight.dtype)


@_standing_in.defjvp
def _to_the_weight(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _standing_in(*primals), tangents[0]
