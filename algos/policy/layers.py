"""The modules that hold weights: projections with their adapters, embeddings and norms.

Matrices keep transformers' `[out, in]` layout. They are the `params` collection, and LoRA's
(arXiv 2106.09685) are `lora`. Adapters that were trained earlier are `frozen_lora`. They stay apart
from `params`, because a small change that is added to a weight is lost in bfloat16.

A matrix is declared as a `variable`, since a `param` could not be a shard of its declared shape.
"""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from turnax.algos.policy import sharding
from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.compute import SAVED, ComputeConfig
from turnax.algos.policy.rounding import as_multiplied

FROZEN_LORA = "frozen_lora"  # of any projections: `down`, `up`, and a `scale` for each rank

_fan_in = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform", in_axis=-1, out_axis=-2)


def saved(x: jax.Array, compute: ComputeConfig) -> jax.Array:
    """Marks a projection's result as one to keep for the backward pass, if there is room."""
    kept = x.astype(compute.dtype) if compute.keeps_rounded else x
    return jnp.asarray(checkpoint_name(kept, SAVED), x.dtype)


class Linear(nn.Module):
    arch: Architecture
    compute: ComputeConfig
    features: int
    bias: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self._random_matrix("params", "weight", (self.features, x.shape[-1]))
        y = self._project(x, weight, self.features)
        if self.has_variable(FROZEN_LORA, "up"):
            y += self._frozen_adapter(x)
        if self.has_variable("lora", "up") or (self.arch.lora_rank and self.is_initializing()):
            y += self._adapter(x)
        if self.bias:
            y += self.param("bias", nn.initializers.zeros, self.features)
        return saved(y, self.compute)

    def _adapter(self, x: jax.Array) -> jax.Array:
        rank = self.arch.lora_rank
        down = self._random_matrix("lora", "down", (rank, x.shape[-1]))
        up = self.variable("lora", "up", jnp.zeros, (self.features, rank)).value
        low = self.arch.lora_scale * self._project(x, down, rank)
        return self._project(checkpoint_name(low, SAVED), up, self.features)

    def _frozen_adapter(self, x: jax.Array) -> jax.Array:
        frozen = self.variables[FROZEN_LORA]
        low = frozen["scale"] * self._project(x, frozen["down"], len(frozen["scale"]))
        return self._project(low, frozen["up"], self.features)

    def _random_matrix(self, collection: str, name: str, shape: tuple[int, int]) -> jax.Array:
        matrix = self.variable(collection, name, lambda: _fan_in(self.make_rng("params"), shape))
        return as_multiplied(self, collection, name, matrix.value)

    def _project(self, x: jax.Array, weight: jax.Array, features: int) -> jax.Array:
        return sharding.project(x, weight, features, self.compute, may_round=True)


class Weight(nn.Module):
    """Holds a matrix, or a stack of them, that has no adapter. A device may have only a shard."""

    shape: tuple[int, ...]

    @nn.compact
    def __call__(self) -> jax.Array:
        def draw() -> jax.Array:
            rows = math.prod(self.shape[:-1])
            return _fan_in(self.make_rng("params"), (rows, self.shape[-1])).reshape(self.shape)

        return as_multiplied(
            self, "params", "weight", self.variable("params", "weight", draw).value
        )


class Embedding(nn.Module):
    """A `[V, D]` table, which turns tokens into states, or states into logits."""

    arch: Architecture
    compute: ComputeConfig

    def setup(self) -> None:
        shape = self.shape = self.arch.vocab_size, self.arch.width
        weight = self.variable("params", "weight", lambda: _fan_in(self.make_rng("params"), shape))
        self.table = jnp.asarray(weight.value)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return sharding.look_up(self.table, tokens, self.shape)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return sharding.project(hidden, self.table, self.arch.vocab_size, self.compute)

    def whole(self) -> jax.Array:
        table = as_multiplied(self, "params", "weight", self.table)
        return sharding.gather(table, self.shape, self.compute.dtype)


class RMSNorm(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        offset = self.arch.norm_offset
        weight = self.param("weight", nn.initializers.constant(1 - offset), x.shape[-1])
        scale = weight.astype(jnp.float32) + offset if offset else weight
        mean_square = jnp.square(x).mean(-1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + self.arch.norm_eps) * scale
