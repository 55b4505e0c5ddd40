"""The sampler's compiled programs, and the weights that they take.

Each runs under `jax.shard_map` on this host's devices, whether the weights are sharded or whole.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from turnax.algos.policy import decoding, generation
from turnax.algos.policy.experts import routes_at
from turnax.algos.policy.generation import PassShape
from turnax.algos.policy.transformer import Transformer, Variables
from turnax.experiments.core.devices import Devices, mesh
from turnax.experiments.core.placement import (
    SPLIT,
    WHOLE,
    cached_by_specs,
    is_sharded,
    within_host,
)


class SamplerPrograms(NamedTuple):
    empty_cache: Any
    prefill: Any
    copy_rows: Any
    routes: Any
    generate: Callable[[PassShape], Any]


def sampler_weights(
    model: Transformer, devices: Devices, variables: Variables, prefix: np.ndarray
) -> decoding.Weights:
    """Does what `decoding.prepare` does, in steps, so that no weight is copied needlessly."""
    encoded = prefix_program(variables, model, devices)(variables, prefix)
    return decoding.sampler_weights(model, unstack_layers(model, variables), encoded)


def unstack_layers(model: Transformer, variables: Variables) -> Variables:
    """Makes a list of each stack, in which the arrays are sharded as the stack's matrices were."""
    return decoding.unstack_layers(variables, model.compute, _entry_of)


def for_this_host(model: Transformer, variables: Variables) -> Variables:
    """Returns weights that this host can sample from while the others do as they please.

    Every host calls this at once, since shards that span them have to move.
    """
    if jax.process_count() == 1 or not is_sharded(variables):
        return variables
    return dict(within_host(unstack_layers(model, variables)))


@cached_by_specs
def prefix_program(specs: Any, model: Transformer, devices: Devices) -> Any:
    encode = functools.partial(decoding.prefill_prefix, model)
    return _on_devices(encode, devices, (specs, WHOLE), WHOLE)


@cached_by_specs
def sampler_programs(specs: Any, model: Transformer, devices: Devices) -> SamplerPrograms:
    """Builds the programs for `decoding.Weights` with these partition specs."""

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def empty_cache(slots: int, rows: int | None) -> Any:
        return _on_devices(functools.partial(model.empty_cache, slots, rows), devices, (), SPLIT)()

    @functools.cache
    def generate(shape: PassShape) -> Any:
        has_shards = any(spec != WHOLE for spec in jax.tree.leaves(specs))
        loop = functools.partial(generation.generate, model, shape, has_shards)
        in_specs = specs, SPLIT, SPLIT, SPLIT, SPLIT, WHOLE, WHOLE
        return _on_devices(loop, devices, in_specs, SPLIT, donate_argnums=1)

    passes = functools.partial(generation.prefill, model)
    prefill = _on_devices(passes, devices, (specs, SPLIT, SPLIT, SPLIT), SPLIT, donate_argnums=1)
    copy_rows = _on_devices(generation.copy_rows, devices, SPLIT, SPLIT, donate_argnums=0)
    routes = _on_devices(routes_at, devices, (SPLIT, WHOLE), SPLIT)
    return SamplerPrograms(empty_cache, prefill, copy_rows, routes, generate)


def _on_devices(
    function: Callable[..., Any], devices: Devices, in_specs: Any, out_specs: Any, **jit: Any
) -> Any:
    mapped = jax.shard_map(
        function, mesh=mesh(devices), in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    return jax.jit(mapped, **jit)


def _entry_of(stack: Any, index: int, dtype: str) -> Any:
    return _entry_program(stack.sharding)(stack, index, dtype)


@functools.cache
def _entry_program(stacked: NamedSharding) -> Any:
    of_one_layer = NamedSharding(stacked.mesh, PartitionSpec(*stacked.spec[1:]))
    return jax.jit(decoding.entry_of, static_argnums=2, out_shardings=of_one_layer)
