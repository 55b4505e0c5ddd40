"""The model's passes for hosted rollouts, compiled to run on all of a host's devices at once.

Each device has a cache of its own. Arrays hold one device's blocks after another's.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from turnax.algos.policy import decoding, sampling
from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.decoding import Weights
from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Host
from turnax.algos.update import AXIS
from turnax.experiments.devices import Devices, mesh, replicate

_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec(AXIS)


class Draws(NamedTuple):
    hidden: Host  # [contexts, width]
    context: Host  # [draws] a place among its own device's contexts
    noise: Host  # [draws]


class Passes:
    def __init__(self, arch: Architecture, devices: Devices) -> None:
        self._arch, self._devices = arch, devices

        def spread(function: Callable[..., Any], *specs: PartitionSpec, **options: Any) -> Any:
            return jax.jit(self._on_each_device(function, specs), **options)

        # One small program serves every layer. All of them in one would take as many times longer
        # to compile, for each batch size.
        embed, layer, norm = decoding.parts_of(arch)
        self.parts = decoding.Parts(
            spread(embed, _WHOLE, _WHOLE, _SPLIT),
            spread(layer, _WHOLE, _SPLIT, _SPLIT, _SPLIT, donate_argnums=1),
            spread(norm, _WHOLE, _SPLIT),
        )
        self.sample = spread(functools.partial(_sample, arch), _WHOLE, _WHOLE, _SPLIT)
        self.empty_cache = jax.jit(self._empty_cache, static_argnums=0)

    def weights(self, variables: Variables, prefix: Host) -> Weights:
        variables = replicate(variables, self._devices)
        layers = _unstack_layers(self._arch, variables, prefix)
        return decoding.with_layers(self._arch, variables, layers)

    def _empty_cache(self, slots: int) -> Any:
        return self._on_each_device(lambda: decoding.empty_cache(self._arch, slots), ())()

    def _on_each_device(self, function: Callable[..., Any], specs: tuple[Any, ...]) -> Any:
        return jax.shard_map(
            function, mesh=mesh(self._devices), in_specs=specs, out_specs=_SPLIT, check_vma=False
        )


passes_for = functools.cache(Passes)
_unstack_layers = jax.jit(decoding.unstack_layers, static_argnums=0)


def _sample(
    arch: Architecture, unembedding: jax.Array, temperature: np.float32, draws: Any
) -> tuple[jax.Array, jax.Array]:
    logits = decoding.logits(arch, unembedding, draws.hidden)
    return sampling.sample(logits, draws.noise, temperature, draws.context)
