"""The tokens of a forward pass, and where each finds its context."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

NOWHERE = 2**31 - 1  # a slot past any cache, which padding is written to


class Ancestry(NamedTuple):
    """A tree of tokens, as `packing.tree.Tree` has it. Each is `[B, Q]`."""

    first: jax.Array
    last: jax.Array
    depth: jax.Array


class View(NamedTuple):
    """Which slots of a pool of keys each block of queries reads."""

    slots: Any  # [B, K], or None if block b reads row b of a cache of rows
    positions: jax.Array  # [B, K] of the tokens in those slots
    visible: jax.Array  # [B, Q, K]
    prefix_start: jax.Array | None = None  # [B, Q] where a sliding window begins in the prefix
    ancestry: Ancestry | None = None  # what `visible` follows from, without a cache


class Inputs(NamedTuple):
    """Blocks of tokens. Without a `view`, each block is a plain sequence and shares nothing.

    It then reads the keys of its own equal run of the pool, in which slots are positions.
    """

    tokens: jax.Array  # [B, Q]
    positions: jax.Array  # [B, Q] counted from the end of the shared prefix
    view: View | None = None
    write: jax.Array | None = None  # [B, Q] the cache's slot for each token, or `NOWHERE`
    wanted: jax.Array | None = None  # [B, W] the only tokens whose hidden states are returned
    # [B] if blocks branch only at their ends: the block that each goes on from, or −1 for none
    parents: jax.Array | None = None
    routes: jax.Array | None = None  # [B, Q, layers, k] experts to use, or −1 to let a layer choose

    def check(self) -> None:
        blocks, tokens = self.tokens.shape
        chex.assert_shape(self.positions, (blocks, tokens))
        if self.view is not None:
            keys = self.view.positions.shape[1]
            chex.assert_tree_shape((self.view.slots, self.view.positions), (blocks, keys))
            chex.assert_shape(self.view.visible, (blocks, tokens, keys))
        if self.write is not None:
            chex.assert_shape(self.write, (blocks, tokens))
        if self.wanted is not None:
            chex.assert_shape(self.wanted, (blocks, None))

    def select(self, x: jax.Array) -> jax.Array:
        """Cuts a `[B, Q, ...]` array down to the wanted tokens."""
        if self.wanted is None:
            return x
        return x[jnp.arange(len(x))[:, None], self.wanted]


def plain_sequences(tokens: jax.Array) -> Inputs:
    """Makes each row of `[B, Q]` tokens a sequence of its own."""
    return Inputs(tokens, jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape))


def one_sequence(tokens: jax.Array) -> Inputs:
    """Makes `[Q]` tokens a tree without branches, whose keys are read a chunk at a time."""
    index = jnp.arange(len(tokens))[None]
    root = jnp.zeros_like(index)
    view = View(index, index, index[..., None] >= index, ancestry=Ancestry(root, root, index))
    return Inputs(tokens[None], index, view, parents=jnp.full(1, -1))
