"""Runs the model's forward passes and its sampler, on all of a host's devices at once.

Each device has a KV cache of its own, and arrays hold one device's blocks after another's. Passes
have a few fixed shapes.
"""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from turnax.algos.policy import decoding
from turnax.algos.policy.experts import is_of_experts
from turnax.algos.policy.generation import PassShape, Prefill, Sequences
from turnax.algos.policy.transformer import Transformer, Variables, is_list
from turnax.experiments.core.devices import Devices
from turnax.experiments.core.memory import release_free_memory
from turnax.experiments.core.placement import bytes_per_device, gathered, is_sharded, place
from turnax.experiments.inference.contexts import Block, CacheManager
from turnax.experiments.inference.pass_shapes import PassShapes, PrefillShape
from turnax.experiments.inference.programs import (
    prefix_program,
    sampler_programs,
    sampler_weights,
    unstack_layers,
)

_PASSES_PER_CALL = 32  # of prefill, at most


class ModelRunner:
    def __init__(
        self, model: Transformer, prefix: np.ndarray, cache: CacheManager, devices: Devices
    ) -> None:
        self._model = model
        self._prefix = prefix
        self._cache = cache
        self._devices = devices
        self._cache_size = (
            cache.capacity,
            (cache.rows_per_device if model.caches_rows else None),
        )
        self.shapes = PassShapes(model, cache.rows_per_device, cache.tokens.shape[1])

    @property
    def may_draft(self) -> bool:
        return any(shape.width > 1 for shape in self.shapes.decoding)

    def open(self, variables: Variables) -> None:
        if not is_sharded(variables):
            variables = place(variables, self._devices)
        elif self._model.compute.gathers_once:
            listed = unstack_layers(self._model, variables)
            variables = _apart_from_experts(gathered, listed)
        self._weights = sampler_weights(self._model, self._devices, variables, self._prefix)
        self._programs = sampler_programs(self._weights, self._model, self._devices)
        self._kv = self._programs.empty_cache(*self._cache_size)

    def close(self) -> None:
        """Frees the cache, which the update has no use for."""
        del self._weights, self._kv
        if not self._model.arch.is_small:
            release_free_memory()

    def memory(self, variables: Variables, *inputs: Any) -> dict[str, int]:
        """Counts the bytes on each device that sampling adds to weights, which may be shapes."""
        weights, kv = self._abstract(variables)
        encode_prefix = prefix_program(variables, self._model, self._devices)
        passes = [encode_prefix.lower(variables, self._prefix)]
        largest = max(self.shapes.decoding, key=lambda shape: shape.blocks * shape.width)
        passes += self._lower(weights, kv, largest, *inputs).values()
        copies = _copies(self._model, variables, weights.variables)
        own_cache = bytes_per_device(kv) // len(self._devices)
        return {
            "sampler_weights": bytes_per_device(copies),
            "kv_cache": own_cache + bytes_per_device(weights.prefix),
            "decoding": max(own.compile().memory_analysis().temp_size_in_bytes for own in passes),
        }

    def lowered(self, variables: Variables, *inputs: Any) -> dict[str, Any]:
        """Lowers `prefill`, and `decoding` without drafts, for weights that may be shapes."""
        weights, kv = self._abstract(variables)
        return self._lower(weights, kv, self.shapes.decoding[0], *inputs)

    def _lower(
        self, weights: decoding.Weights, kv: Any, shape: PassShape, *inputs: Any
    ) -> dict[str, Any]:
        """Lowers the two programs for contexts that fill their rows."""
        programs = sampler_programs(weights, self._model, self._devices)
        longest = self._cache.tokens.shape[1]
        (_, prefill_shape), _ = self.shapes.for_prefill(0, self.shapes.block_width(longest))
        no_blocks = self._in_arrays([[] for _ in self._devices], prefill_shape)
        generate = programs.generate(self.shapes.reaching(shape, longest))
        return {
            "prefill": programs.prefill.lower(weights, kv, self._cache.slots, no_blocks),
            "decoding": generate.lower(weights, kv, *inputs),
        }

    def prefill(self, new: Mapping[int, Sequence[int]]) -> None:
        """Adds tokens to rows. Nothing comes back from the devices, so this does not wait."""
        by_width: dict[int, dict[int, Sequence[int]]] = collections.defaultdict(dict)
        for row, tokens in new.items():
            if len(tokens):
                by_width[self.shapes.block_width(len(tokens))][row] = tokens
        self._copy_rows()
        for width, own in by_width.items():
            blocks = self._cache.allocate(own, width)
            self._run_blocks(blocks, width, longest=int(self._cache.length[list(own)].max()))
        self._copy_rows()

    def generate(self, shape: PassShape, *inputs: Any) -> Sequences:
        """`generation.generate`, with the one transfer of its results to the host."""
        self._kv, sequences = self._programs.generate(shape)(self._weights, self._kv, *inputs)
        on_host: Sequences = jax.device_get(sequences)
        return on_host

    def routes(self, row: int) -> np.ndarray:
        """Reads the `[T, layers, k]` experts that a row's tokens chose, as far as it has any."""
        routes = self._programs.routes(self._kv, self._cache.slots[row])
        device = self._devices[self._cache.device[row]]
        return next(np.asarray(x.data) for x in routes.addressable_shards if x.device == device)

    def _abstract(self, variables: Variables) -> tuple[decoding.Weights, Any]:
        """Returns the shapes of the weights and the cache that `open` would make."""
        model, devices = self._model, self._devices
        prepare = functools.partial(decoding.prepare, model)
        unplaced = jax.eval_shape(prepare, variables, self._prefix)
        placed = place(unplaced.variables, devices, is_sharded(variables))
        if model.compute.gathers_once:
            placed = _apart_from_experts(functools.partial(place, devices=devices), placed)
        weights = unplaced._replace(variables=placed)
        programs = sampler_programs(weights, model, devices)
        return weights, jax.eval_shape(lambda: programs.empty_cache(*self._cache_size))

    def _run_blocks(self, blocks: list[list[Block]], width: int, longest: int) -> None:
        """A block may share a pass with the blocks before it: each layer writes before it reads."""
        # JAX may read the slots after they have changed.
        slots = self._cache.slots[:, : self.shapes.prefill_keys(longest)].copy()
        for places, shape in self.shapes.for_prefill(max(map(len, blocks)), width):
            in_a_call = shape.blocks * _PASSES_PER_CALL
            for start in places[::in_a_call]:
                part = slice(start, min(start + in_a_call, places.stop))
                work = self._in_arrays([of_device[part] for of_device in blocks], shape)
                self._kv = self._programs.prefill(self._weights, self._kv, slots, work)

    def _copy_rows(self) -> None:
        copies = self._cache.take_copies()
        size = self._cache.rows_per_device
        for start in range(0, len(copies), size):
            pairs = np.zeros((len(self._devices), size, 2), np.int32)
            counts = np.zeros(len(self._devices), np.int32)
            for source, row in copies[start : start + size]:
                device = row // size
                pairs[device, counts[device]] = source % size, row % size
                counts[device] += 1
            self._kv = self._programs.copy_rows(self._kv, pairs.reshape(-1, 2), counts)

    def _in_arrays(self, blocks: list[list[Block]], shape: PrefillShape) -> Prefill:
        """Lays each device's blocks out in passes of this shape."""
        row, start, count = np.zeros((3, len(blocks), _PASSES_PER_CALL * shape.blocks), np.int32)
        tokens = np.zeros((*row.shape, shape.width), np.int32)
        for device, own in enumerate(blocks):
            row[device, : len(own)] = [block.row % self._cache.rows_per_device for block in own]
            start[device, : len(own)] = [block.start for block in own]
            count[device, : len(own)] = [len(block.tokens) for block in own]
        is_real = np.arange(shape.width) < count[..., None]
        tokens[is_real] = [token for own in blocks for block in own for token in block.tokens]
        # Devices that share the weights must all be in every pass.
        passes = np.full(len(blocks), -(-max(map(len, blocks)) // shape.blocks), np.int32)
        arrays: dict[str, Any] = {
            "row": row.reshape(-1, shape.blocks),
            "start": start.reshape(-1, shape.blocks),
            "size": count.reshape(-1, shape.blocks),
            "tokens": tokens.reshape(-1, *shape),
            "passes": passes,
        }
        return Prefill(**arrays)


def _apart_from_experts(change: Callable[[Any], Any], variables: Variables) -> Variables:
    """Experts are never gathered. Their tokens come to them, and so each is read on one device."""
    changed = jax.tree.map_with_path(lambda p, x: x if is_of_experts(p) else change(x), variables)
    return dict(changed)


def _copies(model: Transformer, variables: Variables, sampled_from: Variables) -> list[Any]:
    """Lists the sampler's weights that are copies, for being taken apart, rounded or gathered."""
    gathers = is_sharded(variables) and model.compute.gathers_once
    copies = []
    for name, tree in variables.items():
        stored = jax.tree.leaves_with_path(tree["layers"], is_leaf=is_list)
        listed = jax.tree.leaves(sampled_from[name]["layers"], is_leaf=is_list)
        for (path, before), after in zip(stored, listed, strict=True):
            is_gathered = gathers and not is_of_experts(path)
            if is_gathered or not is_list(before) or before[0].dtype != after[0].dtype:
                copies.append(after)
    if gathers:
        return [*copies, sampled_from["params"] | {"layers": None}]
    head = sampled_from["params"]["lm_head"]
    table = variables["params"]["embed_tokens" if model.arch.tied_embeddings else "lm_head"]
    if head["weight"].dtype != table["weight"].dtype:
        copies.append(head)
    return copies
