"""Runs the model's forward passes and its sampler, on all of a host's devices at once.

Each device has a KV cache of its own, and arrays hold one device's blocks after another's. Passes
have a few fixed shapes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import PartitionSpec

from turnax.algos.policy import decoding, generation
from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.generation import PassShape, Sequences
from turnax.algos.policy.sharding import AXIS, has_shards, is_shard
from turnax.algos.policy.transformer import Variables, unembedding
from turnax.experiments.core.devices import Devices, mesh
from turnax.experiments.core.memory import release_free_memory
from turnax.experiments.core.placement import by_placement, bytes_per_device, place, within_host
from turnax.experiments.inference.kv_cache import SPARE_SLOTS, Block, KVCacheManager

_PREFILL_BLOCK, _DRAFTED_BLOCK = 8, 4  # tokens
_MARGIN = 1.15  # by which drafts must promise to be faster. Twice that changes the shape mid-turn
_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec(AXIS)


class ModelRunner:
    def __init__(
        self, arch: Architecture, prefix: np.ndarray, cache: KVCacheManager, devices: Devices
    ) -> None:
        self._arch, self._prefix, self._cache, self._devices = arch, prefix, cache, devices
        self._programs = _compiled(arch, devices)
        on_cpu, rows = devices[0].platform == "cpu", cache.rows_per_device
        # Loading the weights once costs about as much as computing this many tokens.
        self._pass_cost = 32 if on_cpu else 256
        # For a small model, compiling more shapes would cost more than it saves.
        self._prefill_sizes = [64] if arch.is_small else [8, 64] if on_cpu else [32, 256]
        kinds = itertools.product([1, _DRAFTED_BLOCK], [16, 64] if on_cpu else [64, 256])
        self.shapes = list(dict.fromkeys(PassShape(min(n // w, rows), w) for w, n in kinds))
        if arch.is_small:
            self.shapes = [PassShape(min(rows, SPARE_SLOTS), 1)]

    def open(self, variables: Variables) -> None:
        self._weights = self._sampler_weights(place(variables, self._devices))
        self._kv = self._programs.empty_cache(self._cache.capacity)

    def close(self) -> None:
        """Frees the cache, which the update has no use for."""
        del self._weights, self._kv
        if not self._arch.is_small:
            release_free_memory()

    def memory(self, variables: Variables, *inputs: Any) -> dict[str, int]:
        """The bytes on each device that `generate` adds to these weights, which may be shapes."""
        programs, count = self._programs, len(self._devices)
        weights = jax.eval_shape(self._sampler_weights, variables)
        kv = jax.eval_shape(lambda: programs.empty_cache(self._cache.capacity))
        size = count * max(self._prefill_sizes)
        shapes = (size, self._cache.slots.shape[1]), size, (size, _PREFILL_BLOCK), size
        blocks: Any = decoding.Blocks._make(np.zeros(shape, np.int32) for shape in shapes)
        layer = weights.layers[0]
        x, contexts = jax.eval_shape(programs.embed, (weights.embedding, layer.prefix), blocks)
        widest = max(self.shapes, key=math.prod)
        passes = [
            programs.prefill_prefix.lower(variables, self._prefix),
            programs.layer.lower(layer, kv[0], x, contexts[0]),
            programs.generate(widest).lower(weights, kv, *inputs),
        ]
        # Weights that were stacked have been copied, and those that were lists have not.
        stacks = [
            name
            for name, tree in variables.items()
            if not any(isinstance(x, list) for x in flatten_dict(tree["layers"]).values())
        ]
        copied = [own.variables[name] for own in weights.layers for name in stacks]
        table = unembedding(self._arch, variables)
        is_narrowed = bytes_per_device(weights.unembedding) < bytes_per_device(table)
        prefix = bytes_per_device([own.prefix for own in weights.layers])
        return {
            "sampler_weights": bytes_per_device([copied, [weights.unembedding] * is_narrowed]),
            "kv_cache": bytes_per_device(kv) // count + prefix,
            "decoding": max(own.compile().memory_analysis().temp_size_in_bytes for own in passes),
        }

    def prefill(self, new: Mapping[int, Sequence[int]]) -> None:
        """Adds tokens to rows. Nothing comes back from the devices, so this does not wait."""
        blocks = self._cache.allocate(new, _PREFILL_BLOCK)
        # A block may share a pass with the blocks before it: each layer writes before it reads.
        for start, size in self._batches(max(map(len, blocks))):
            self._prefill([of_device[start : start + size] for of_device in blocks], size)

    def choose_shape(self, contexts: int, acceptance: float) -> tuple[PassShape, int, int]:
        """The one that should give most tokens for its cost, if drafts are right that often.

        Also the fewest and the most distinct contexts for which it is nearly the best.
        """
        blocks, width = np.array(self.shapes).T[..., None]
        busy = np.minimum(blocks, np.arange(1, self._cache.rows_per_device + 1))
        tokens = busy * (1 - acceptance**width) / (1 - acceptance)
        # A block reads its context's keys at about the cost of one more token.
        rates = tokens / (self._pass_cost + blocks * width + busy) / np.where(width > 1, _MARGIN, 1)
        best = rates[:, contexts - 1].argmax()
        suits = np.flatnonzero(rates[best] * _MARGIN**2 >= rates.max(0)) + 1
        return self.shapes[best], int(suits.min()), int(suits.max())

    def generate(self, shape: PassShape, *inputs: Any) -> Sequences:
        """`generation.generate`, with the one transfer of its results to the host."""
        self._kv, sequences = self._programs.generate(shape)(self._weights, self._kv, *inputs)
        on_host: Sequences = jax.device_get(sequences)
        return on_host

    def _sampler_weights(self, variables: Variables) -> decoding.Weights:
        prefix = self._programs.prefill_prefix(variables, self._prefix)
        return decoding.sampler_weights(self._arch, unstack_layers(self._arch, variables), prefix)

    def _batches(self, count: int) -> Iterator[tuple[int, int]]:
        """Starts and sizes that cover `count` blocks, padded where that is cheaper than a split."""
        small, large, start = self._prefill_sizes[0], self._prefill_sizes[-1], 0

        def cost(blocks: int, size: int) -> int:
            return -(-blocks // size) * (self._pass_cost + size * _PREFILL_BLOCK)

        while (left := min(count - start, large)) > 0:
            size = small if cost(left, small) < cost(left, large) else large
            yield start, size
            start += size

    def _prefill(self, blocks: list[list[Block]], size: int) -> None:
        """One small program serves every layer, and compiles much sooner than all would."""
        rows, start, count = np.zeros((3, len(blocks) * size), np.int32)
        tokens = np.zeros((len(rows), _PREFILL_BLOCK), np.int32)
        for device, of_device in enumerate(blocks):
            for i, block in enumerate(of_device, device * size):
                rows[i], start[i], count[i] = block.row, block.start, len(block.tokens)
                tokens[i, : count[i]] = block.tokens
        batch = decoding.Blocks(self._cache.slots[rows], start, tokens, count)  # type: ignore[arg-type]
        layers, programs = self._weights.layers, self._programs
        x, contexts = programs.embed((self._weights.embedding, layers[0].prefix), batch)
        for i, kind in enumerate(self._arch.type_indices):
            x, self._kv[i] = programs.layer(layers[i], self._kv[i], x, contexts[kind])


def unstack_layers(arch: Architecture, variables: Variables) -> Variables:
    """Compiled a weight at a time, so that those that need no change are not copied."""
    return decoding.unstack_layers(arch, variables, _layer_of)


def for_this_host(arch: Architecture, variables: Variables) -> Variables:
    """Weights that this host can sample from while the others do as they please.

    Every host calls this at once, since shards that span them have to move.
    """
    if jax.process_count() == 1 or not has_shards(variables):
        return variables
    return dict(within_host(unstack_layers(arch, variables)))


_layer_of = jax.jit(decoding.layer_of, static_argnums=0)


class _Programs(NamedTuple):
    prefill_prefix: Any
    embed: Any
    layer: Any
    generate: Callable[[PassShape], Any]
    empty_cache: Any


@functools.cache
def _compiled(arch: Architecture, devices: Devices) -> _Programs:
    on_devices = functools.partial(jax.shard_map, mesh=mesh(devices), check_vma=False)

    def program(function: Callable[..., Any], *specs: Any, out: Any = _SPLIT, **jit: Any) -> Any:
        """The function's first argument is weights, and `specs` are for the others."""

        def on_device(weights: Any, *rest: Any) -> Any:
            def own(x: Any) -> Any:
                return x.replace(data=x.data[0]) if is_shard(x) else x

            return function(jax.tree.map(own, weights, is_leaf=is_shard), *rest)

        def run(weights: Any, *rest: Any) -> Any:
            in_specs = by_placement(weights, _SPLIT, _WHOLE), *specs
            return on_devices(on_device, in_specs=in_specs, out_specs=out)(weights, *rest)

        return jax.jit(run, **jit)

    def empty_cache(slots: int) -> Any:
        empty = functools.partial(decoding.empty_cache, arch, slots)
        return on_devices(empty, in_specs=(), out_specs=_SPLIT)()

    @functools.cache
    def generate(shape: PassShape) -> Any:
        loop = functools.partial(generation.generate, arch, shape)
        return program(loop, *[_SPLIT] * 4, _WHOLE, _WHOLE, donate_argnums=1)

    return _Programs(
        program(functools.partial(decoding.prefill_prefix, arch), _WHOLE, out=_WHOLE),
        program(functools.partial(decoding.embed_blocks, arch), _SPLIT),
        program(functools.partial(decoding.apply_layer, arch), *[_SPLIT] * 3, donate_argnums=1),
        generate,
        jax.jit(empty_cache, static_argnums=0),
    )
