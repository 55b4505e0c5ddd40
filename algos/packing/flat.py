"""Packs a few whole rows into each micro-batch, in pure JAX.

Only rows that are equal throughout are shared, and padding is computed too. In return attention is
dense, with no gathers or loops, and the last layer runs only where a trained token is predicted.
"""

import dataclasses
import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from turnax.algos.packing.equal_rows import sort_equal_rows
from turnax.algos.packing.packed import Packed
from turnax.algos.policy.inputs import Inputs, plain_sequences
from turnax.algos.sizes import next_multiple


@dataclasses.dataclass(frozen=True)
class FlatPacking:
    rows: int  # in a micro-batch
    targets_per_row: int  # no row may have more trained tokens
    rows_per_example: int = 1  # this many neighbouring rows stay together, as a pair must
    copies: int = 1  # up to this many equal rows are computed once, and count as one

    def __post_init__(self) -> None:
        if self.rows % self.rows_per_example:
            raise ValueError(f"{self.rows} rows are not whole examples of {self.rows_per_example}")
        if self.copies > 1 and self.rows_per_example > 1:
            raise ValueError("rows that must stay together cannot be shared")


class Flat(NamedTuple):
    """One micro-batch, in which each block is a row."""

    tokens: jax.Array  # [B, T − 1], since a row's last token predicts nothing
    wanted: jax.Array  # [B, W] the positions that predict a trained token
    source: jax.Array  # [M]
    target: jax.Array  # [M]
    num_targets: jax.Array  # []
    rows: jax.Array  # [B × copies]

    def inputs(self) -> Inputs:
        return plain_sequences(self.tokens)._replace(wanted=self.wanted)

    def origins(self) -> tuple[jax.Array, jax.Array]:
        first_copy = self.rows.reshape(len(self.tokens), -1)[:, :1]
        return jnp.broadcast_to(first_copy, self.tokens.shape), self.inputs().positions


@functools.partial(jax.jit, static_argnums=2)
def pack_flat(tokens: jax.Array, trained: jax.Array, packing: FlatPacking) -> Packed:
    """Packs `[R, T]` tokens. An example with no `trained` token is left out."""
    chex.assert_rank(tokens, 2)
    chex.assert_equal_shape([tokens, trained])
    num_rows = len(tokens)

    examples = trained.reshape(num_rows // packing.rows_per_example, -1)
    is_needed = jnp.repeat(examples.any(-1), packing.rows_per_example)
    blocks = _share_blocks(tokens, trained, is_needed, packing.copies)
    padding = next_multiple(num_rows, packing.rows) - num_rows
    rows = jnp.pad(blocks, [(0, padding), (0, 0)], constant_values=num_rows)
    rows = rows.reshape(-1, packing.rows, packing.copies)

    fill = functools.partial(_fill, tokens, trained, packing.targets_per_row)
    micro_batches, places = jax.vmap(fill)(rows[..., 0])
    micro_batches = micro_batches._replace(rows=rows.reshape(len(rows), -1))

    block_of_row = jnp.zeros(num_rows, jnp.int32).at[blocks].set(jnp.arange(num_rows)[:, None])
    target_index = jnp.where(trained, places.reshape(-1, tokens.shape[1])[block_of_row], 0)
    count = -(-(blocks[:, 0] < num_rows).sum() // packing.rows)
    return Packed(micro_batches, count, target_index)


def _share_blocks(
    tokens: jax.Array, trained: jax.Array, is_needed: jax.Array, copies: int
) -> jax.Array:
    """Lists the `[R, copies]` rows of each block, padded with R. The empty blocks come last."""
    num_rows = len(tokens)
    if copies == 1:
        return jnp.flatnonzero(is_needed, size=num_rows, fill_value=num_rows)[:, None]
    is_read = jax.lax.cummax(trained.astype(jnp.int32), axis=1, reverse=True)
    order, earlier = sort_equal_rows((2 * tokens + trained) * is_read, is_needed)
    block = jnp.cumsum(earlier % copies == 0) - 1
    members = jnp.where(is_needed[order], order, num_rows)
    return jnp.full((num_rows, copies), num_rows).at[block, earlier % copies].set(members)


def _fill(
    tokens: jax.Array, trained: jax.Array, targets_per_row: int, rows: jax.Array
) -> tuple[Flat, jax.Array]:
    """Makes the micro-batch of these rows, and also returns their `target_index`."""
    tokens = jnp.take(tokens, rows, axis=0, fill_value=0)
    trained = jnp.take(trained, rows, axis=0, fill_value=False)

    first_places = functools.partial(jnp.flatnonzero, size=targets_per_row)
    wanted = jax.vmap(first_places)(trained[:, 1:])
    chex.assert_shape(wanted, (len(rows), targets_per_row))

    is_real = jnp.arange(targets_per_row) < trained.sum(-1, keepdims=True)
    source = jnp.flatnonzero(is_real, size=wanted.size)
    target = jnp.take_along_axis(tokens, wanted + 1, axis=1).ravel()[source]
    places = jnp.where(trained, trained.cumsum().reshape(trained.shape) - 1, 0)
    return Flat(tokens[:, :-1], wanted, source, target, is_real.sum(), rows), places
