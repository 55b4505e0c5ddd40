"""The Gated DeltaNet mixer: a short convolution, and then the recurrence of `delta_rule.py`.

A recurrence cannot read a mask. So each block of tokens starts from exactly one state: that of its
parent in a tree, of its row in the cache, or of the prefix.
"""

import dataclasses
import functools
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from turnax.algos.policy import sharding
from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.delta_rule import Writes, delta_chunks, delta_step
from turnax.algos.policy.inputs import NOWHERE, Inputs
from turnax.algos.policy.layers import Linear, RMSNorm, Weight
from turnax.algos.policy.matmul import narrowed


class State(NamedTuple):
    """All that one layer keeps of each of R contexts."""

    memory: jax.Array  # [1, R, H, key_dim, value_dim]
    recent: jax.Array  # [kernel − 1, R, channels] the convolution's latest inputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int = 4  # tokens that the convolution reads

    is_recurrent: ClassVar[bool] = True

    def build(self, arch: Architecture, compute: ComputeConfig) -> "DeltaNet":
        return DeltaNet(self, arch, compute, parent=None)

    def empty_cache(self, slots: int, rows: int | None, compute: ComputeConfig) -> State:
        if rows is None:
            raise ValueError("a recurrent state needs a cache of rows")
        memory = jnp.zeros((1, rows, self.value_heads, self.key_dim, self.value_dim))
        return State(memory, jnp.zeros((self.kernel - 1, rows, self.channels)))

    def matmul_weights(self, width: int) -> int:
        return width * (self.channels + 2 * self.value_heads * (self.value_dim + 1))

    def saved_width(self, width: int) -> int:
        return self.channels + self.value_heads * (self.value_dim + 2) + width

    @property
    def channels(self) -> int:
        """The width of a token's queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class DeltaNet(nn.Module):
    spec: DeltaNetSpec
    arch: Architecture
    compute: ComputeConfig

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        inputs: Inputs,
        layer: jax.Array,
        prefix: State | None,
        cache: State | None,
    ) -> tuple[jax.Array, State]:
        """Returns the results, and the cache or else each block's last state.

        No two blocks may extend the same row of a cache.
        """
        spec, (blocks, tokens, _) = self.spec, x.shape
        linear = functools.partial(Linear, self.arch, self.compute)
        is_real = (
            jnp.ones((blocks, tokens), bool) if inputs.write is None else inputs.write != NOWHERE
        )
        first = prefix or spec.empty_cache(0, 1, self.compute)
        if cache is not None:
            first = _read(cache, first, inputs, is_real)
        parents = _parents(inputs)

        projected = linear(spec.channels, name="in_proj_qkv")(x)
        history = _with_history(projected, first.recent.swapaxes(0, 1), parents)
        queries, keys, values = self._heads(nn.silu(self._convolve(history)))
        rate = jax.nn.sigmoid(linear(spec.value_heads, name="in_proj_b")(x))
        log_decay = _Decay(name="decay")(linear(spec.value_heads, name="in_proj_a")(x))
        writes = Writes(queries, keys, values, *(y * is_real[..., None] for y in (rate, log_decay)))
        if tokens == 1 and cache is not None:
            out, memory = delta_step(first.memory[0], writes)
        else:
            out, memory = delta_chunks(first.memory[0], parents, writes)

        latest = is_real.sum(-1, keepdims=True) + jnp.arange(spec.kernel - 1)
        last = State(memory[None], history[jnp.arange(blocks)[:, None], latest].swapaxes(0, 1))
        if cache is not None:
            last = _written(cache, last, inputs, is_real)

        gate = linear(spec.value_heads * spec.value_dim, name="in_proj_z")(inputs.select(x))
        norm = RMSNorm(dataclasses.replace(self.arch, norm_offset=0.0), name="memory_norm")
        out = norm(inputs.select(out)).reshape(gate.shape) * nn.silu(gate)
        return linear(self.arch.width, name="out_proj")(out), last

    def _convolve(self, history: jax.Array) -> jax.Array:
        """Mixes each channel over the last few tokens."""
        shape, dtype = (self.spec.channels, 1, self.spec.kernel), self.compute.dtype
        weight = narrowed(sharding.gather(Weight(shape, name="conv1d")(), shape, dtype), dtype)
        tokens = history.shape[1] - self.spec.kernel + 1
        terms = (history[:, i : i + tokens] * weight[:, 0, i] for i in range(self.spec.kernel))
        return functools.reduce(jnp.add, terms)

    @nn.nowrap
    def _heads(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Splits the channels into queries, keys and values, with a head for each value head."""
        spec = self.spec
        width = spec.key_heads * spec.key_dim
        queries, keys, values = jnp.split(x, [width, 2 * width], axis=-1)

        def unit_heads(y: jax.Array) -> jax.Array:
            y = y.reshape(*y.shape[:2], spec.key_heads, spec.key_dim)
            y *= jax.lax.rsqrt(jnp.square(y).sum(-1, keepdims=True) + 1e-6)
            return jnp.repeat(y, spec.value_heads // spec.key_heads, axis=2)

        values = values.reshape(*x.shape[:2], spec.value_heads, spec.value_dim)
        return unit_heads(queries) * spec.key_dim**-0.5, unit_heads(keys), values


class _Decay(nn.Module):
    """Computes the log of each head's decay, as Mamba 2 does."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        log_speed = self.param("A_log", nn.initializers.zeros, x.shape[-1])
        bias = self.param("dt_bias", nn.initializers.ones, x.shape[-1])
        return -jnp.exp(log_speed.astype(jnp.float32)) * nn.softplus(x + bias)


def _parents(inputs: Inputs) -> jax.Array:
    if inputs.parents is not None:
        return inputs.parents
    if inputs.view is not None and inputs.view.ancestry is not None:
        raise ValueError("a recurrence cannot follow a tree that branches inside its blocks")
    return jnp.full(len(inputs.tokens), -1)


def _with_history(x: jax.Array, first: jax.Array, parents: jax.Array) -> jax.Array:
    """Puts the tokens that come just before each `[B, Q, channels]` block in front of it."""
    count = first.shape[1]
    history = jnp.hstack([jnp.broadcast_to(first, (len(x), *first.shape[1:])), x])
    before = jnp.where(parents[:, None, None] >= 0, history[parents, x.shape[1] :], first)
    return history.at[:, :count].set(before)


def _rows(inputs: Inputs) -> jax.Array | slice:
    """Finds each block's row of the cache, whose number is also that of its first slot."""
    is_each_row = inputs.view is None or inputs.view.slots is None
    return slice(None) if is_each_row else inputs.view.slots[:, 0]  # type: ignore[union-attr]


def _read(cache: State, prefix: State, inputs: Inputs, is_real: jax.Array) -> State:
    """Returns each block's state. One that begins its row has the prefix's."""
    begins = is_real[:, 0] & (inputs.positions[:, 0] == 0)

    def choose(own: jax.Array, first: jax.Array) -> jax.Array:
        return jnp.where(
            jnp.expand_dims(begins, range(1, own.ndim - 1)), first, own[:, _rows(inputs)]
        )

    return State(*map(choose, cache, prefix))


def _written(cache: State, last: State, inputs: Inputs, is_real: jax.Array) -> State:
    rows = _rows(inputs)
    if isinstance(rows, slice):
        return last
    rows = jnp.where(is_real[:, 0], rows, NOWHERE)
    return State(*(old.at[:, rows].set(new) for old, new in zip(cache, last, strict=True)))
