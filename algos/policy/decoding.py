"""The transformer with a cache, for prefill and for decoding.

A scan copies each layer's weights out of their stack. With the few tokens of a decoding pass that
copy costs more than the arithmetic. So the sampler unrolls the layers, and takes the stacks apart
once for a whole batch of rollouts.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from turnax.algos.policy.block import Caches
from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.details import Details
from turnax.algos.policy.inputs import NOWHERE, Inputs, View
from turnax.algos.policy.kv_pool import KV
from turnax.algos.policy.matmul import narrowed
from turnax.algos.policy.sampling import sample, top_tokens
from turnax.algos.policy.transformer import Transformer, Variables, is_list


class Weights(NamedTuple):
    """A policy that has prefilled the shared prefix, ready to decode."""

    variables: Variables  # in lists, and with an `lm_head` even if the embeddings are tied
    prefix: Caches | None


class Drawn(NamedTuple):
    token: jax.Array
    logp: jax.Array
    details: Details


class Blocks(NamedTuple):
    """Block b adds `tokens[b, :size[b]]` to a context with `start[b]` tokens in the cache."""

    slots: jax.Array  # [B, T] the cache's slot for each position of that context
    start: jax.Array  # [B]
    tokens: jax.Array  # [B, Q]
    size: jax.Array  # [B]

    def inputs(self, is_each_row: bool = False) -> Inputs:
        """`is_each_row` promises that block b extends row b of a cache of rows."""
        offsets = jnp.arange(self.tokens.shape[1])
        positions = self.start[:, None] + offsets
        is_real = offsets < self.size[:, None]
        own_slots = jnp.take_along_axis(self.slots, positions, axis=1, mode="clip")

        key_positions = jnp.broadcast_to(jnp.arange(self.slots.shape[1]), self.slots.shape)
        visible = is_real[..., None] & (key_positions[:, None] <= positions[..., None])
        view = View(None if is_each_row else self.slots, key_positions, visible)
        return Inputs(self.tokens, positions, view, write=jnp.where(is_real, own_slots, NOWHERE))


def prepare(model: Transformer, variables: Variables, prefix: jax.Array) -> Weights:
    """Gets a policy ready to decode contexts that all start with the `[P]` tokens of `prefix`."""
    unstacked = unstack_layers(variables, model.compute)
    return sampler_weights(model, unstacked, prefill_prefix(model, variables, prefix))


def entry_of(stack: jax.Array, index: jax.Array | int, dtype: str) -> jax.Array:
    """Takes one layer's array out of a stack. A matrix is rounded now, and not in every pass."""
    return narrowed(stack[index], dtype) if stack.ndim > 2 else stack[index]


def unstack_layers(
    variables: Variables, compute: ComputeConfig, take: Callable[[Any, int, str], Any] = entry_of
) -> Variables:
    """Returns the variables with a list for each weight of the layers."""

    def listed(x: Any) -> Any:
        if not is_list(x):
            return [take(x, i, compute.dtype) for i in range(len(x))]
        if compute.keeps_rounded and x[0].ndim > 1:
            return [narrowed(own, compute.dtype) for own in x]
        return x

    return {
        name: tree | {"layers": jax.tree.map(listed, tree["layers"], is_leaf=is_list)}
        for name, tree in variables.items()
    }


def prefill_prefix(model: Transformer, variables: Variables, tokens: jax.Array) -> Caches | None:
    """Computes the prefix's cache with the attention that a rollout's other tokens get."""
    scanned = dataclasses.replace(model.compute, tree_attention=None, unroll=False)
    stacks = Transformer(model.arch, scanned).bind(variables).encode_prefix(tokens)

    def rounded(part: Any) -> Any:
        is_attention = isinstance(part, KV)  # a recurrent state stays in float32
        return KV(*(narrowed(x, scanned.dtype) for x in part)) if is_attention else part

    stacks = jax.tree.map(rounded, stacks, is_leaf=lambda x: isinstance(x, KV))
    prefix: Caches | None = jax.tree.map(list, stacks)
    return prefix


def sampler_weights(model: Transformer, unstacked: Variables, prefix: Caches | None) -> Weights:
    params = unstacked["params"]
    table = params["embed_tokens" if model.arch.tied_embeddings else "lm_head"]["weight"]
    head = {"lm_head": {"weight": narrowed(table, model.compute.dtype)}}
    return Weights(unstacked | {"params": params | head}, prefix)


def extend(
    model: Transformer, weights: Weights, cache: Caches | None, inputs: Inputs
) -> tuple[jax.Array, Caches]:
    """Computes the `[B × W, D]` hidden states of the wanted tokens, and the cache with them all."""
    hidden, cache = _decoder(model, weights).hidden_states(inputs, weights.prefix, cache)
    return hidden.reshape(-1, model.arch.width), cache


def next_token(
    model: Transformer,
    weights: Weights,
    temperature: jax.Array,
    hidden: jax.Array,
    noise: jax.Array,
    rows: jax.Array | None = None,
    top: int = 0,
) -> Drawn:
    """Draws tokens from the hidden states that `extend` gave, as `sample` describes."""
    logits = _decoder(model, weights).logits(hidden)
    details = top_tokens(logits, temperature, top)
    if rows is not None:
        details = {name: x[rows] for name, x in details.items()}
    return Drawn(*sample(logits, noise, temperature, rows), details)


def _decoder(model: Transformer, weights: Weights) -> Transformer:
    # With so few queries the cost is in reading keys, so finer chunks that stop sooner pay.
    tile = model.compute.tile // 2
    compute = dataclasses.replace(model.compute, tile=tile, unroll=True, is_decoding=True)
    arch = dataclasses.replace(model.arch, tied_embeddings=False)
    return Transformer(arch, compute).bind(weights.variables)
