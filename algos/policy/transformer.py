"""One Llama-family transformer: the tiny policy and every pretrained one.

Weights keep transformers' names and its `[out, in]` layout. They are the `params` collection, and
LoRA's are `lora`. One compiled layer serves all layers, so a weight that trains is stacked over
them. One that is frozen may be a list instead, whose arrays the sampler uses without a copy.

Adapters that were trained earlier are the `frozen_lora` collection. They stay apart from `params`,
because a small change that is added to a weight is lost when that weight is rounded to bfloat16.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.ad_checkpoint import checkpoint_name

from turnax.algos.policy.architecture import Architecture, LayerType
from turnax.algos.policy.attention import KV, SAVED, Ancestry, View, attend, written
from turnax.algos.policy.fused_attention import attend_fused
from turnax.algos.policy.sharding import Shard, gather, look_up, project

Variables = dict[str, Any]
FROZEN_LORA = "frozen_lora"  # of any projections: `down`, `up`, and a `scale` for each rank

fan_in = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform", in_axis=-1, out_axis=-2)
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {"silu": nn.silu, "gelu": nn.gelu}
_NO_WINDOW = 2**29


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
        def matrix(collection: str, name: str, rows: int) -> Any:
            def init() -> jax.Array:
                return jnp.asarray(fan_in(self.make_rng("params"), (rows, x.shape[-1])))

            return self.variable(collection, name, init).value

        rank, dtype = self.arch.lora_rank, self.arch.compute.dtype
        y = project(x, matrix("params", "weight", self.features), dtype)
        if self.has_variable(FROZEN_LORA, "up"):
            frozen = self.variables[FROZEN_LORA]
            y += project(frozen["scale"] * project(x, frozen["down"], dtype), frozen["up"], dtype)
        if self.has_variable("lora", "up") or (rank and self.is_initializing()):
            low = self.arch.lora_scale * project(x, matrix("lora", "down", rank), dtype)
            up = self.variable("lora", "up", jnp.zeros, (self.features, rank)).value
            y += project(checkpoint_name(low, SAVED), up, dtype)
        if self.bias:
            y += self.param("bias", nn.initializers.zeros, self.features)
        return jnp.asarray(checkpoint_name(y, SAVED))


class RMSNorm(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        offset, eps = self.arch.norm_offset, self.arch.norm_eps
        weight = self.param("weight", nn.initializers.constant(1 - offset), x.shape[-1])
        scale = weight.astype(jnp.float32) + offset if offset else weight
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps) * scale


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

        def norm(name: str, h: jax.Array) -> jax.Array:
            return RMSNorm(arch, name=name)(h)

        def heads(name: str, h: jax.Array, count: int) -> jax.Array:
            y = Linear(arch, count * arch.head_dim, arch.qkv_bias, name=f"{name}_proj")(h)
            y = y.reshape(len(h), count, -1)
            return norm(f"{name}_norm", y) if arch.qk_norm and name != "v" else y

        h = norm("input_layernorm", x)
        k, v = _rotate(heads("k", h, arch.kv_heads), *rotation), heads("v", h, arch.kv_heads)
        pool = KV(k.swapaxes(0, 1), v.swapaxes(0, 1))
        if cache is not None and write is not None:
            pool = written(cache, write, pool)
        if wanted is not None:
            x, h, rotation = jax.tree.map(lambda y: y[wanted], (x, h, rotation))
        q = _rotate(heads("q", h, arch.heads), *rotation) * arch.query_scale
        q = q.reshape(len(view.slots), -1, *q.shape[1:])
        fused = cache is None and arch.compute.fused_attention
        h = (attend_fused if fused else attend)(q, pool, view, prefix, arch.compute)
        h = Linear(arch, arch.width, arch.output_bias, name="o_proj")(h.reshape(len(x), -1))
        x += norm("post_attention_layernorm", h) if arch.post_norms else h

        h = norm("pre_feedforward_layernorm" if arch.post_norms else "post_attention_layernorm", x)
        gate = Linear(arch, arch.mlp_width, arch.mlp_bias, name="gate_proj")(h)
        h = Linear(arch, arch.mlp_width, arch.mlp_bias, name="up_proj")(h)
        h = _ACTIVATIONS[arch.activation](gate) * h
        h = Linear(arch, arch.width, arch.mlp_bias, name="down_proj")(h)
        return x + (norm("post_feedforward_layernorm", h) if arch.post_norms else h), pool


def forward(
    arch: Architecture, variables: Variables, inputs: Inputs, prefix: KV | None = None
) -> tuple[jax.Array, KV]:
    """The final hidden states, `[blocks, tokens, width]`, and each layer's keys and values."""
    tokens, positions, view = inputs
    offset = 0 if prefix is None else prefix.keys.shape[2]
    contexts = layer_contexts(arch, view, positions, positions.ravel()[view.slots], offset)
    weights = flatten_dict({name: x["layers"] for name, x in variables.items() if "layers" in x})
    listed = {path: weights.pop(path) for path in [*weights] if isinstance(weights[path], list)}

    def layer(x: jax.Array, scanned: tuple[Any, ...]) -> Any:
        index, kind, own, own_prefix = scanned
        if listed:
            options = [{path: x[i] for path, x in listed.items()} for i in range(arch.layers)]
            own = own | jax.lax.switch(index, [lambda x=x: x for x in options])
        context = jax.tree.map(lambda *x: jax.lax.select_n(kind, *x), *contexts)
        whole = gather(unflatten_dict(own), arch.compute.dtype)
        return Layer(arch).apply(whole, x, own_prefix, None, context)

    # The backward pass computes each layer again. It keeps the matmuls, if there is room for them.
    has_room = 4 * tokens.size * arch.layers * arch.matmul_width <= 0.8 * arch.spare_bytes
    keep = jax.checkpoint_policies.save_only_these_names(*[SAVED] * has_room)
    x, pools = jax.lax.scan(
        jax.checkpoint(layer, policy=keep, prevent_cse=False),
        embed(arch, variables["params"]["embed_tokens"]["weight"], tokens.ravel()),
        (jnp.arange(arch.layers), jnp.array(arch.type_indices), weights, prefix),
    )
    return final_norm(arch, variables["params"]["norm"], x).reshape(*tokens.shape, -1), pools


def embed(arch: Architecture, table: jax.Array | Shard, tokens: jax.Array) -> jax.Array:
    return look_up(table, tokens) * arch.embedding_scale


def final_norm(arch: Architecture, params: Variables, x: jax.Array) -> jax.Array:
    return jnp.asarray(RMSNorm(arch).apply({"params": params}, x))


def layer_contexts(
    arch: Architecture, view: View, positions: jax.Array, key_positions: jax.Array, offset: int
) -> list[Context]:
    """One for each distinct type of layer. Positions count from `offset`, the prefix's length."""

    def context(kind: LayerType) -> Context:
        at = (positions + offset).reshape(-1, 1, 1).astype(jnp.float32)
        angles = at * kind.rope_frequencies(arch.head_dim)
        if not any(other.window for other in arch.layer_types):
            return Context(view, (jnp.cos(angles), jnp.sin(angles)))
        first = positions + 1 - (kind.window or _NO_WINDOW)
        visible = view.visible & (key_positions[:, None] >= first[..., None])
        windowed = view._replace(visible=visible, prefix_start=first + offset)
        return Context(windowed, (jnp.cos(angles), jnp.sin(angles)))

    return list(map(context, arch.distinct_types))


def causal(tokens: jax.Array) -> Inputs:
    """One plain sequence."""
    index = jnp.arange(len(tokens))[None]
    view = View(index, index[..., None] >= index, ancestry=Ancestry(0 * index, 0 * index, index))
    return Inputs(tokens[None], index, view)


def encode_prefix(arch: Architecture, variables: Variables, tokens: jax.Array) -> KV | None:
    """The keys and values of the tokens that all rows start with."""
    return forward(arch, variables, causal(tokens))[1] if len(tokens) else None


def unembedding(arch: Architecture, variables: Variables) -> Any:
    """The `[vocabulary, width]` matrix that turns hidden states into logits."""
    name = "embed_tokens" if arch.tied_embeddings else "lm_head"
    return variables["params"][name]["weight"]


def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
