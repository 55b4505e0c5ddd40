"""The attention mixer: grouped heads, RoPE and sliding windows, over a cache of keys and values."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.dense_attention import attend_dense
from turnax.algos.policy.inputs import Inputs, View
from turnax.algos.policy.kv_pool import KV, empty_pool, written
from turnax.algos.policy.layers import Linear, RMSNorm
from turnax.algos.policy.pooled_attention import attend_pooled
from turnax.algos.policy.rope import RopeScaling, Yarn, rope_frequencies, rotate
from turnax.algos.policy.row_cache import RowKV, attend_rows, empty_rows, written_in_rows
from turnax.algos.policy.tree_attention import attend_tree

Cache = KV | RowKV

_NO_WINDOW = 2**29


@dataclasses.dataclass(frozen=True)
class LayerType:
    """How one layer treats positions."""

    rope_theta: float | None = 10_000.0  # None for no positions, as in some of SmolLM3's layers
    rope_scaling: RopeScaling | Yarn | None = None
    window: int | None = None  # how many tokens a query sees, itself included


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    # A pattern that repeats over the model's layers. Types differ only in numbers, which a layer
    # looks up, so they share their compiled code and do not lengthen the period.
    layer_types: tuple[LayerType, ...] = (LayerType(),)
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    query_scale: float = 1.0  # on top of 1 / sqrt(head_dim)
    rotary_dim: int | None = None  # how much of each head RoPE turns, if not all
    output_gate: bool = False  # whether each query comes with a gate on its result

    is_recurrent: ClassVar[bool] = False

    def build(self, arch: Architecture, compute: ComputeConfig) -> "Attention":
        return Attention(self, arch, compute, parent=None)

    def empty_cache(self, slots: int, rows: int | None, compute: ComputeConfig) -> Cache:
        if rows is None:
            return empty_pool((self.kv_heads, slots, self.head_dim), compute.dtype)
        return empty_rows((slots // rows, rows, self.kv_heads, self.head_dim), compute)

    def matmul_weights(self, width: int) -> int:
        return width * self._projected

    def saved_width(self, width: int) -> int:
        return self._projected + width

    @property
    def _projected(self) -> int:
        """The width of a token's queries, gates, keys, values and results together."""
        return ((2 + self.output_gate) * self.heads + 2 * self.kv_heads) * self.head_dim

    def rope(self, layer: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the frequencies of one layer's RoPE, and the length that it gives."""
        width, kinds = self.rotary_dim or self.head_dim, self.layer_types
        frequencies = [rope_frequencies(width, x.rope_theta, x.rope_scaling) for x in kinds]
        lengths = [getattr(x.rope_scaling, "attention_factor", 1) for x in kinds]
        return _entry(np.stack(frequencies), layer), _entry(np.array(lengths, np.float32), layer)

    def window(self, layer: jax.Array) -> jax.Array | None:
        """Returns the length of one layer's window, or None if no layer has one."""
        if not any(kind.window for kind in self.layer_types):
            return None
        return _entry(np.array([kind.window or _NO_WINDOW for kind in self.layer_types]), layer)


class Attention(nn.Module):
    spec: AttentionSpec
    arch: Architecture
    compute: ComputeConfig

    @nn.compact
    def __call__(
        self, x: jax.Array, inputs: Inputs, layer: jax.Array, prefix: KV | None, cache: Cache | None
    ) -> tuple[jax.Array, Cache]:
        """Mixes `[B, Q, D]` states into `[B, W, D]` results, and returns the pool that they read.

        That is the `cache` with their keys and values written to it. Without one, token i is slot i
        of a pool of their own. `prefix` is the pool of the tokens that all contexts start with.
        """
        spec = self.spec
        offset = 0 if prefix is None else prefix.keys.shape[1]
        rope = spec.rope(layer)

        keys = self._normalised("k", self._heads("k", x, spec.kv_heads, spec.head_dim))
        keys = rotate(keys, inputs.positions + offset, *rope)
        values = self._heads("v", x, spec.kv_heads, spec.head_dim)
        pool = _pool_with(cache, inputs, keys, values)

        positions = inputs.select(inputs.positions)
        with_gates = self._heads(
            "q", inputs.select(x), spec.heads, (1 + spec.output_gate) * spec.head_dim
        )
        queries, gates = jnp.split(with_gates, [spec.head_dim], axis=-1)
        queries = (
            rotate(self._normalised("q", queries), positions + offset, *rope) * spec.query_scale
        )

        if inputs.view is None:
            view = _plain_view(positions, pool)
        else:
            view = inputs.view._replace(visible=inputs.select(inputs.view.visible))
        if (window := spec.window(layer)) is not None:
            view = within_window(view, positions, window, offset)
        with jax.named_scope("attend"):
            mixed = self._kernel(inputs, cache)(queries, pool, view, prefix, self.compute)
        chex.assert_equal_shape([mixed, queries])
        if spec.output_gate:
            mixed *= jax.nn.sigmoid(gates)

        output = Linear(self.arch, self.compute, self.arch.width, spec.output_bias, name="o_proj")
        return output(mixed.reshape(*positions.shape, -1)), pool

    @nn.nowrap
    def _kernel(self, inputs: Inputs, cache: Cache | None) -> Callable[..., jax.Array]:
        if isinstance(cache, RowKV):
            return attend_rows
        if inputs.view is None:
            return attend_dense
        if self.compute.tree_attention and cache is None and inputs.wanted is None:
            return attend_tree
        return attend_pooled

    def _heads(self, name: str, x: jax.Array, count: int, width: int) -> jax.Array:
        """Projects `[B, Q, D]` states to `[B, Q, count, width]`."""
        y = Linear(self.arch, self.compute, count * width, self.spec.qkv_bias, name=f"{name}_proj")(
            x
        )
        return y.reshape(*x.shape[:2], count, width)

    def _normalised(self, name: str, heads: jax.Array) -> jax.Array:
        return RMSNorm(self.arch, name=f"{name}_norm")(heads) if self.spec.qk_norm else heads


def within_window(view: View, positions: jax.Array, window: jax.Array | int, offset: int) -> View:
    """Hides the keys that lie before each query's window. The prefix is `offset` tokens long."""
    first = positions + 1 - window
    visible = view.visible & (view.positions[:, None] >= first[..., None])
    return view._replace(visible=visible, prefix_start=first + offset)


def _pool_with(cache: Cache | None, inputs: Inputs, keys: jax.Array, values: jax.Array) -> Cache:
    """Writes `[B, Q, G, E]` keys and values to the cache, or else makes a pool of them."""
    new = KV(_by_slot(keys), _by_slot(values))
    if cache is None:
        return new
    assert inputs.write is not None
    if isinstance(cache, RowKV):
        return written_in_rows(cache, inputs.write, keys, values)
    return written(cache, inputs.write.ravel(), new)


def _plain_view(positions: jax.Array, pool: Cache) -> View:
    slots = jnp.arange(pool.keys.shape[1]).reshape(len(positions), -1)
    key_positions = jnp.broadcast_to(jnp.arange(slots.shape[1]), slots.shape)
    return View(slots, key_positions, key_positions[:, None] <= positions[..., None])


def _by_slot(x: jax.Array) -> jax.Array:
    """Turns `[B, Q, G, E]` keys or values into `[G, N, E]`."""
    return x.reshape(-1, *x.shape[2:]).swapaxes(0, 1)


def _entry(pattern: np.ndarray, layer: jax.Array) -> jax.Array:
    """Looks a layer up in a repeating pattern. If all are alike, XLA is given a constant."""
    if (pattern == pattern[0]).all():
        return jnp.asarray(pattern[0])
    return jnp.asarray(pattern)[layer % len(pattern)]
