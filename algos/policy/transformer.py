"""One Llama-family transformer: the tiny policy and every pretrained one.

Weights keep transformers' names and its `[out, in]` layout, stacked over layers so that one
compiled layer serves them all. They are the `params` collection; LoRA's are `lora`.
"""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from turnax.algos.policy.architecture import Architecture, ComputeConfig
from turnax.algos.policy.attention import KV, SAVED, View, attend, written
from turnax.algos.policy.fused_attention import attend_fused
from turnax.algos.policy.matmul import matmul

Variables = dict[str, Any]

_fan_in = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform", in_axis=-1, out_axis=-2)


class Inputs(NamedTuple):
    """Blocks of tokens, and where their context is."""

    tokens: jax.Array  # [blocks, tokens]
    positions: jax.Array  # [blocks, tokens], counted from the end of the shared prefix
    view: View


class Context(NamedTuple):
    """What every layer knows of the tokens."""

    view: View
    rotation: tuple[jax.Array, jax.Array]
    write: jax.Array | None = None  # [blocks × tokens] cache slots; one out of range is dropped
    wanted: jax.Array | None = None  # the only tokens that go on, and that `view` is for


class Linear(nn.Module):
    arch: Architecture
    features: int
    bias: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def project(x: jax.Array, weight: jax.Array) -> jax.Array:
            return matmul("ni,oi->no", x, weight, self.arch.compute.dtype)

        y = project(x, self.param("weight", _fan_in, (self.features, x.shape[-1])))
        rank = self.arch.lora_rank
        if self.has_variable("lora", "up") or (rank and self.is_initializing()):
            shape = rank, x.shape[-1]
            down = self.variable("lora", "down", lambda: _fan_in(self.make_rng("params"), shape))
            up = self.variable("lora", "up", jnp.zeros, (self.features, rank))
            low = checkpoint_name(self.arch.lora_scale * project(x, down.value), SAVED)
            y += project(low, up.value)
        if self.bias:
            y += self.param("bias", nn.initializers.zeros, self.features)
        return jnp.asarray(checkpoint_name(y, SAVED))


class RMSNorm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param("weight", nn.initializers.ones, x.shape[-1])
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.eps) * weight


class Table(nn.Module):
    """A vector for each token of the vocabulary."""

    arch: Architecture

    @nn.compact
    def __call__(self) -> jax.Array:
        return self.param("weight", _fan_in, (self.arch.vocab_size, self.arch.width))


class Layer(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(
        self, x: jax.Array, prefix: KV | None, cache: KV | None, context: Context
    ) -> tuple[jax.Array, KV]:
        """Transforms `[blocks × tokens, width]` states, and gives the pool that they attended to.

        That is the `cache` with their keys and values written to it. Without one, token i is slot i
        of a pool of their own.
        """
        arch, (view, rotation, write, wanted) = self.arch, context

        def heads(name: str, h: jax.Array, count: int) -> jax.Array:
            y = Linear(arch, count * arch.head_dim, arch.qkv_bias, name=f"{name}_proj")(h)
            y = y.reshape(len(h), count, -1)
            return (
                RMSNorm(arch.norm_eps, name=f"{name}_norm")(y)
                if arch.qk_norm and name != "v"
                else y
            )

        h = RMSNorm(arch.norm_eps, name="input_layernorm")(x)
        k, v = _rotate(heads("k", h, arch.kv_heads), *rotation), heads("v", h, arch.kv_heads)
        pool = KV(k.swapaxes(0, 1), v.swapaxes(0, 1))
        if cache is not None and write is not None:
            pool = written(cache, write, pool)
        if wanted is not None:
            x, h, rotation = jax.tree.map(lambda y: y[wanted], (x, h, rotation))
        q = _rotate(heads("q", h, arch.heads), *rotation)
        q = q.reshape(len(view.slots), -1, *q.shape[1:])
        fused = cache is None and arch.compute.fused_attention
        h = (attend_fused if fused else attend)(q, pool, view, prefix, arch.compute)
        x += Linear(arch, arch.width, arch.output_bias, name="o_proj")(h.reshape(len(x), -1))

        h = RMSNorm(arch.norm_eps, name="post_attention_layernorm")(x)
        gate = Linear(arch, arch.mlp_width, arch.mlp_bias, name="gate_proj")(h)
        h = nn.silu(gate) * Linear(arch, arch.mlp_width, arch.mlp_bias, name="up_proj")(h)
        x += Linear(arch, arch.width, arch.mlp_bias, name="down_proj")(h)
        return x, pool


class Transformer(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(self, inputs: Inputs, prefix: KV | None = None) -> tuple[jax.Array, KV]:
        """The final hidden states, `[blocks, tokens, width]`, and each layer's keys and values."""
        arch = self.arch
        x = Table(arch, name="embed_tokens")()[inputs.tokens.ravel()]
        if not arch.tied_embeddings and self.is_initializing():
            Table(arch, name="lm_head")()
        offset = 0 if prefix is None else prefix.keys.shape[2]
        context = Context(inputs.view, rotation_at(arch, inputs.positions + offset))

        # The backward pass keeps the matmuls and recomputes what is cheap.
        keep = jax.checkpoint_policies.save_only_these_names(SAVED)
        layers = nn.scan(
            nn.remat(Layer, policy=keep, prevent_cse=False),
            variable_axes={"params": 0, "lora": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast, nn.broadcast),
            length=arch.layers,
            check_constancy_invariants=False,
        )(arch, name="layers")
        x, pools = layers(x, prefix, None, context)
        return RMSNorm(arch.norm_eps, name="norm")(x).reshape(*inputs.tokens.shape, -1), pools


def forward(
    arch: Architecture, variables: Variables, inputs: Inputs, prefix: KV | None = None
) -> tuple[jax.Array, KV]:
    """The transformer as a pure function."""
    result: Any = Transformer(arch).apply(variables, inputs, prefix)
    return result[0], result[1]


def init_variables(arch: Architecture, key: jax.Array) -> Variables:
    arch = dataclasses.replace(arch, compute=ComputeConfig())
    return dict(Transformer(arch).init(key, causal(jnp.zeros(1, jnp.int32))))


def causal(tokens: jax.Array) -> Inputs:
    """One plain sequence."""
    index = jnp.arange(len(tokens))
    return Inputs(tokens[None], index[None], View(index[None], (index[:, None] >= index)[None]))


def encode_prefix(arch: Architecture, variables: Variables, tokens: jax.Array) -> KV | None:
    """The keys and values of the tokens that all rows start with."""
    return forward(arch, variables, causal(tokens))[1] if len(tokens) else None


def unembedding(arch: Architecture, variables: Variables) -> jax.Array:
    """The `[vocabulary, width]` matrix that turns hidden states into logits."""
    name = "embed_tokens" if arch.tied_embeddings else "lm_head"
    return jnp.asarray(variables["params"][name]["weight"])


def rotation_at(arch: Architecture, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    angles = positions.reshape(-1, 1, 1).astype(jnp.float32) * arch.rope_frequencies()
    return jnp.cos(angles), jnp.sin(angles)


def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
