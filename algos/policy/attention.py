"""The attention mixer: grouped heads, RoPE and sliding windows, over a cache of keys and values."""

import dataclasses
from collections.abc import Callable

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
from turnax.algos.policy.rope import RopeScaling, rope_frequencies, rotate
from turnax.algos.policy.row_cache import RowKV, attend_rows, empty_rows, written_in_rows
from turnax.algos.policy.tree_attention import attend_tree

Cache = KV | RowKV

_NO_WINDOW = 2**29


@dataclasses.dataclass(frozen=True)
class LayerType:
    """How one layer treats positions."""

    rope_theta: float | None = 10_000.0  # None for no positions, as in some of SmolLM3's layers
    rope_scaling: RopeScaling | None = None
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

    def build(self, arch: Architecture, compute: ComputeConfig) -> "Attention":
        return Attention(self, arch, compute, parent=None)

    def empty_cache(self, slots: int, rows: int | None, compute: ComputeConfig) -> Cache:
        if rows is None:
            return empty_pool((self.kv_heads, slots, self.head_dim), compute.dtype)
        return empty_rows((slots // rows, rows, self.kv_heads, self.head_dim), compute)

    def matmul_weights(self, width: int) -> int:
        return 2 * width * (self.heads + self.kv_heads) * self.head_dim

    def saved_width(self, width: int) -> int:
        return 2 * (self.heads + self.kv_heads) * self.head_dim + width

    def frequencies(self, layer: jax.Array) -> jax.Array:
        """Returns the frequencies of one layer's RoPE."""
        kinds = self.layer_types
        table = [rope_frequencies(self.head_dim, x.rope_theta, x.rope_scaling) for x in kinds]
        return _entry(np.stack(table), layer)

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
        frequencies = spec.frequencies(layer)

        keys = self._heads("k", x, spec.kv_heads, spec.qk_norm)
        keys = rotate(keys, inputs.positions + offset, frequencies)
        values = self._heads("v", x, spec.kv_heads, normalise=False)
        pool = _pool_with(cache, inputs, keys, values)

        positions = inputs.select(inputs.positions)
        queries = self._heads("q", inputs.select(x), spec.heads, spec.qk_norm)
        queries = rotate(queries, positions + offset, frequencies) * spec.query_scale

        if inputs.view is None:
            view = _plain_view(positions, pool)
        else:
            view = inputs.view._replace(visible=inputs.select(inputs.view.visible))
        if (window := spec.window(layer)) is not None:
            view = within_window(view, positions, window, offset)
        with jax.named_scope("attend"):
            mixed = self._kernel(inputs, cache)(queries, pool, view, prefix, self.compute)
        chex.assert_equal_shape([mixed, queries])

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

    def _heads(self, name: str, x: jax.Array, count: int, normalise: bool) -> jax.Array:
        """Projects `[B, Q, D]` states to `[B, Q, count, E]`."""
        features = count * self.spec.head_dim
        y = Linear(self.arch, self.compute, features, self.spec.qkv_bias, name=f"{name}_proj")(x)
        y = y.reshape(*x.shape[:2], count, self.spec.head_dim)
        return RMSNorm(self.arch, name=f"{name}_norm")(y) if normalise else y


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
