"""One layer, and one period of layers."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.inputs import Inputs
from turnax.algos.policy.layers import RMSNorm


class BlockCache(NamedTuple):
    """Each is of its part's own kind."""

    mixer: Any = None
    mlp: Any = None  # the experts that each token chose, if there are any


Caches = tuple[BlockCache, ...]  # one for each block of the period


class Block(nn.Module):
    """A mixer and then an MLP, each of which reads the normalised state and adds to it."""

    mixer: nn.Module
    mlp: nn.Module
    arch: Architecture
    post_norms: bool = False

    @nn.compact
    def __call__(
        self, x: jax.Array, inputs: Inputs, layer: jax.Array, prefix: BlockCache, cache: BlockCache
    ) -> tuple[jax.Array, BlockCache]:
        def norm(name: str, x: jax.Array) -> jax.Array:
            return RMSNorm(self.arch, name=f"{name}_layernorm")(x)

        # A weight is then named by its own module alone, as in `q_proj`.
        nn.share_scope(self, self.mixer)
        nn.share_scope(self, self.mlp)

        mixed, mixer_cache = self.mixer(norm("input", x), inputs, layer, prefix.mixer, cache.mixer)
        if self.post_norms:
            mixed = norm("post_attention", mixed)
        x = inputs.select(x) + self.arch.residual_scale * mixed

        normalised = norm("pre_feedforward" if self.post_norms else "post_attention", x)
        change, mlp_cache = self.mlp(normalised, inputs, layer, cache.mlp)
        if self.post_norms:
            change = norm("post_feedforward", change)
        return x + self.arch.residual_scale * change, BlockCache(mixer_cache, mlp_cache)


class Period(nn.Module):
    """The blocks that the layers repeat. If there are several, they are `block_0` and so on."""

    arch: Architecture
    compute: ComputeConfig

    @nn.compact
    def __call__(
        self, x: jax.Array, inputs: Inputs, repeat: jax.Array, prefix: Caches, cache: Caches
    ) -> tuple[jax.Array, Caches]:
        arch, size = self.arch, len(self.arch.period)
        new_cache = []
        for i, spec in enumerate(arch.period):
            mixer = spec.mixer.build(arch, self.compute)
            mlp = spec.mlp.build(arch, self.compute)
            block = Block(mixer, mlp, arch, spec.post_norms, name=f"block_{i}")
            if size == 1:
                nn.share_scope(self, block)
            own_inputs = inputs if i == size - 1 else inputs._replace(wanted=None)
            x, own_cache = block(x, own_inputs, repeat * size + i, prefix[i], cache[i])
            new_cache.append(own_cache)
        return x, tuple(new_cache)
