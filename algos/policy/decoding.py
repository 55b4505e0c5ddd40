"""The transformer with a KV cache, a layer at a time.

Training scans over stacked layers, and XLA copies each layer's weights out of the stack. With the
few tokens of a decoding pass that copy costs more than the arithmetic. So here the layers are taken
apart once for a whole batch of rollouts.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.attention import KV, View, empty_pool
from turnax.algos.policy.lora import merge_adapters
from turnax.algos.policy.matmul import matmul
from turnax.algos.policy.sampling import sample
from turnax.algos.policy.transformer import (
    Context,
    Layer,
    RMSNorm,
    Variables,
    encode_prefix,
    rotation_at,
    unembedding,
)

Cache = list[KV]  # by layer

_NOWHERE = 2**31 - 1  # a slot past any cache


class LayerWeights(NamedTuple):
    variables: Variables
    prefix: KV | None


class Weights(NamedTuple):
    """A policy that has prefilled the shared prefix, ready to decode."""

    embedding: jax.Array
    layers: list[LayerWeights]
    norm: Variables
    unembedding: jax.Array


class Blocks(NamedTuple):
    """Block i adds `tokens[i, :size[i]]` to a context with `start[i]` tokens in the cache."""

    slots: jax.Array  # [blocks, T] the cache slot of each position of that context
    start: jax.Array  # [blocks]
    tokens: jax.Array  # [blocks, tokens]
    size: jax.Array  # [blocks]


def unstack_layers(
    arch: Architecture, variables: Variables, prefix: jax.Array
) -> list[LayerWeights]:
    if arch.compute.dtype == "float32":  # bfloat16 would round small adapters away
        variables = merge_adapters(arch, variables)
    # As for every other token of a rollout. A fused kernel could not run outside `shard_map`.
    unfused = _computed_with(arch, fused_attention=None)
    stacked = LayerWeights(
        {name: tree["layers"] for name, tree in variables.items()},
        encode_prefix(unfused, variables, prefix),
    )
    stacked = jax.tree.map(lambda x: x.astype(arch.compute.dtype) if x.ndim > 2 else x, stacked)
    return [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(arch.layers)]


def with_layers(arch: Architecture, variables: Variables, layers: list[LayerWeights]) -> Weights:
    """Apart from `unstack_layers`, so that a caller can jit that and not copy the embeddings."""
    params, table = variables["params"], unembedding(arch, variables).astype(arch.compute.dtype)
    return Weights(params["embed_tokens"]["weight"], layers, {"params": params["norm"]}, table)


def empty_cache(arch: Architecture, slots: int) -> Cache:
    shape = arch.kv_heads, slots, arch.head_dim
    return [empty_pool(shape, arch.compute.dtype) for _ in range(arch.layers)]


class ForwardFns(NamedTuple):
    """The pieces of a pass, which a caller may compile one by one."""

    embed: Callable[..., tuple[jax.Array, Context, Context]]
    layer: Callable[..., tuple[jax.Array, KV]]
    norm: Callable[..., jax.Array]


def forward_fns(arch: Architecture) -> ForwardFns:
    # With so few queries the cost is in reading keys, so finer chunks that stop sooner pay.
    arch = _computed_with(arch, tile=arch.compute.tile // 2)
    fns: list[Callable[..., Any]] = [_embed, _layer, _norm]
    return ForwardFns(*(functools.partial(part, arch) for part in fns))


def extend(
    fns: ForwardFns, weights: Weights, cache: Cache, blocks: Blocks
) -> tuple[jax.Array, Cache]:
    """The hidden state after each block's last token, and the cache with the blocks in it."""
    x, context, last_context = fns.embed(weights.embedding, weights.layers[0].prefix, blocks)
    cache, contexts = list(cache), [context] * (len(cache) - 1) + [last_context]
    for i, layer in enumerate(weights.layers):
        x, cache[i] = fns.layer(layer, cache[i], x, contexts[i])
    return fns.norm(weights.norm, x), cache


def next_token(
    arch: Architecture,
    unembedding: jax.Array,
    temperature: jax.Array,
    hidden: jax.Array,
    noise: jax.Array,
    rows: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The step after `extend`: draws tokens from its hidden states, as `sample` describes."""
    logits = matmul("nd,vd->nv", hidden, unembedding, arch.compute.dtype)
    return sample(logits, noise, temperature, rows)


def _computed_with(arch: Architecture, **changes: Any) -> Architecture:
    return dataclasses.replace(arch, compute=dataclasses.replace(arch.compute, **changes))


def _embed(
    arch: Architecture, embedding: jax.Array, prefix: KV | None, blocks: Blocks
) -> tuple[jax.Array, Context, Context]:
    """Also gives the layers' context, and the last layer's, which wants one token of a block."""
    slots, start, tokens, size = blocks
    offsets = jnp.arange(tokens.shape[1])
    positions, real = start[:, None] + offsets, offsets < size[:, None]
    visible = real[..., None] & (jnp.arange(slots.shape[1]) <= positions[..., None])
    own = jnp.take_along_axis(slots, positions, 1, mode="clip")
    write = jnp.where(real, own, _NOWHERE).ravel()
    rotation = rotation_at(arch, positions + (0 if prefix is None else prefix.keys.shape[1]))
    context = last = Context(View(slots, visible), rotation, write)
    if len(offsets) > 1:
        wanted = jnp.arange(len(size)) * len(offsets) + jnp.maximum(size - 1, 0)
        last = Context(View(slots, visible.any(1, keepdims=True)), rotation, write, wanted)
    return embedding[tokens.ravel()], context, last


def _layer(
    arch: Architecture, weights: LayerWeights, cache: KV, x: jax.Array, context: Context
) -> tuple[jax.Array, KV]:
    result: Any = Layer(arch).apply(weights.variables, x, weights.prefix, cache, context)
    return result[0], result[1]


def _norm(arch: Architecture, variables: Variables, x: jax.Array) -> jax.Array:
    return jnp.asarray(RMSNorm(arch.norm_eps).apply(variables, x))
