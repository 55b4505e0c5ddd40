"""New weights: a whole model's, or low-rank adapters (arXiv 2106.09685) on every projection."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from turnax.algos.policy.architecture import Architecture, ComputeConfig
from turnax.algos.policy.transformer import (
    Layer,
    RMSNorm,
    Variables,
    causal,
    fan_in,
    layer_contexts,
)


def init_variables(arch: Architecture, key: jax.Array) -> Variables:
    return dict(_Weights(dataclasses.replace(arch, compute=ComputeConfig())).init(key))


def init_adapters(arch: Architecture, key: jax.Array) -> Variables:
    """Adapters that leave the model as it is."""
    # Under jit the base weights, which nothing uses, are never made.
    return {"lora": jax.jit(lambda: init_variables(arch, key)["lora"])()}


def weight_shapes(arch: Architecture) -> Variables:
    return dict(jax.tree.map(lambda x: x, _shapes(arch)))


@functools.cache
def _shapes(arch: Architecture) -> Variables:
    return dict(jax.eval_shape(lambda: init_variables(arch, jax.random.key(0))))


class _Table(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(self) -> None:
        self.param("weight", fan_in, (self.arch.vocab_size, self.arch.width))


class _Weights(nn.Module):
    """Declares them all, by running one token through the layers."""

    arch: Architecture

    @nn.compact
    def __call__(self) -> None:
        arch, x = self.arch, jnp.zeros((1, self.arch.width))
        for name in ["embed_tokens"] + ["lm_head"] * (not arch.tied_embeddings):
            _Table(arch, name=name)()
        _, positions, view = causal(jnp.zeros(1, jnp.int32))
        layers = nn.scan(
            Layer,
            variable_axes={"params": 0, "lora": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=arch.layers,
            check_constancy_invariants=False,
        )
        context = layer_contexts(arch, view, positions, positions, 0)[0]
        layers(arch, name="layers")(x, None, None, context)
        RMSNorm(arch, name="norm")(x)
