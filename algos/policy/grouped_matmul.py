"""A matmul in which each tile of tokens has a matrix of its own, chosen from a stack.

`jax.lax.ragged_dot` has the same purpose, but on a CPU or a GPU it multiplies every token by every
matrix. In the einsums, n counts tiles, t their tokens, and i and o a matrix's inputs and outputs.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.matmul import matmul


class Tiles(NamedTuple):
    matrix: jax.Array  # [n] each tile's place in the stack
    used: jax.Array  # [] the results of any later tiles mean nothing


def grouped_matmul(
    x: jax.Array, stack: jax.Array, tiles: Tiles, compute: ComputeConfig
) -> jax.Array:
    """Multiplies `[n, t, i]` tiles by their `[o, i]` matrices."""
    if compute.batches_experts:  # a loop would make an accelerator wait for the host
        return matmul("nti,noi->nto", x, stack[tiles.matrix], compute.dtype)
    return _tile_by_tile(compute.dtype, x, stack, tiles)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tile_by_tile(dtype: str, x: jax.Array, stack: jax.Array, tiles: Tiles) -> jax.Array:
    # A loop of data-dependent length has no automatic transpose.
    def product(tile: jax.Array, out: jax.Array) -> jax.Array:
        # XLA repacks the right operand in every call, so the matrix goes on the left.
        own = matmul("oi,ti->ot", _entry(stack, tiles.matrix[tile]), x[tile], dtype)
        return out.at[tile].set(jax.lax.optimization_barrier(own).T)

    zeros = jnp.zeros((*x.shape[:2], stack.shape[1]), x.dtype)
    return jnp.asarray(jax.lax.fori_loop(0, tiles.used, product, zeros))


_Saved = tuple[jax.Array, jax.Array, Tiles]


def _forward(dtype: str, x: jax.Array, stack: jax.Array, tiles: Tiles) -> tuple[jax.Array, _Saved]:
    return _tile_by_tile(dtype, x, stack, tiles), (x, stack, tiles)


def _backward(dtype: str, saved: _Saved, d_out: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    """Each gradient has a loop of its own, so that a frozen stack's is never computed."""
    x, stack, tiles = saved

    def of_tokens(tile: jax.Array, d_x: jax.Array) -> jax.Array:
        own = matmul("to,oi->ti", d_out[tile], _entry(stack, tiles.matrix[tile]), dtype)
        return d_x.at[tile].set(own)

    def of_matrix(tile: jax.Array, d_stack: jax.Array) -> jax.Array:
        own = matmul("to,ti->oi", d_out[tile], x[tile], dtype)
        return d_stack.at[tiles.matrix[tile]].set(d_stack[tiles.matrix[tile]] + own)

    d_x = jax.lax.fori_loop(0, tiles.used, of_tokens, jnp.zeros_like(x))
    d_stack = jax.lax.fori_loop(0, tiles.used, of_matrix, jnp.zeros_like(stack, jnp.float32))
    return d_x, d_stack.astype(stack.dtype), None


_tile_by_tile.defvjp(_forward, _backward)


def _entry(stack: jax.Array, index: jax.Array) -> jax.Array:
    """Takes a matrix as its bits. To slice 16-bit floats, XLA on a CPU would convert them all."""
    if stack.dtype.itemsize != 2:
        return stack[index]
    return stack.view(jnp.uint16)[index].view(stack.dtype)
