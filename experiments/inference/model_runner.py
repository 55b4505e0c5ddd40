"""Runs the model's forward passes and its sampler, on all of a host's devices at once.

Each device has a KV cache of its own, and arrays hold one device's blocks after another's. Batches
have a few fixed sizes, which are all compiled before the first token.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from turnax.algos.policy import decoding
from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.transformer import Variables
from turnax.algos.update import AXIS
from turnax.experiments.core.devices import Devices, mesh, replicate
from turnax.experiments.core.memory import release_free_memory
from turnax.experiments.inference.kv_cache import Block, KVCacheManager

_PREFILL_BLOCK = 8  # tokens
_PASS_COST = 32  # loading the weights once costs about as much as computing this many tokens
_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec(AXIS)


class ModelRunner:
    def __init__(
        self, arch: Architecture, prefix: np.ndarray, cache: KVCacheManager, devices: Devices
    ) -> None:
        self._arch, self._prefix, self._cache, self._devices = arch, prefix, cache, devices
        self._forward, self._next_token, self._empty_cache = _compiled(arch, devices)
        self._hidden = np.zeros((len(cache.length), arch.width), np.float32)  # of each last token
        # For a small model, compiling more batch sizes would cost more than it saves.
        decode = [32] if arch.is_small else [8, 16, 32, 48, 64, 96, 128, 192]
        self._sizes = {
            1: [*(size for size in decode if size < cache.rows_per_device), cache.rows_per_device],
            _PREFILL_BLOCK: [64] if arch.is_small else [4, 16, 64],
        }
        self._is_warm = False

    def open(self, variables: Variables) -> None:
        variables = replicate(variables, self._devices)
        layers = _unstack_layers(self._arch, variables, self._prefix)
        self._weights = decoding.with_layers(self._arch, variables, layers)
        self._kv = self._empty_cache(self._cache.capacity)
        if not self._is_warm:  # so that nothing compiles in the middle of a run
            for width, sizes in self._sizes.items():
                for size in sizes:
                    self._run([[]] * len(self._devices), size, width)
            for size in self._sizes[1]:
                self._draw(np.zeros((len(self._devices), size), int), 0, 0, 1.0)
            self._is_warm = True

    def close(self) -> None:
        """Frees the cache, which the update has no use for."""
        del self._weights, self._kv
        if not self._arch.is_small:
            release_free_memory()

    def forward(self, new: Mapping[int, Sequence[int]]) -> None:
        """Adds tokens to rows: one to each in a decode pass, and more in a prefill."""
        width = 1 if all(len(tokens) == 1 for tokens in new.values()) else _PREFILL_BLOCK
        blocks, last = self._cache.allocate(new, width)
        # A block may share a pass with the blocks before it: each layer writes before it reads.
        results = [
            self._run([of_device[start : start + size] for of_device in blocks], size, width)
            for start, size in self._batches(max(map(len, blocks)), width)
        ]
        hidden = np.hstack([np.asarray(x).reshape(len(blocks), -1, x.shape[-1]) for x in results])
        self._hidden[list(new)] = hidden[self._cache.device[list(new)], last]

    def sample(self, rows: np.ndarray, noise: np.ndarray, temperature: float) -> list[np.ndarray]:
        """The next token of each row, and its log-prob. Equal contexts share their logits."""
        cache, distinct = self._cache, []
        context, all_noise = np.zeros(len(cache.length), int), np.zeros(len(cache.length))
        all_noise[rows] = noise
        for device in range(cache.devices):
            local = rows[cache.device[rows] == device]
            last = cache.slots[local, cache.length[local] - 1]
            _, first, context[local] = np.unique(last, return_index=True, return_inverse=True)
            distinct.append(local[first])
        size = min(size for size in self._sizes[1] if size >= max(map(len, distinct)))
        padded = np.array([np.pad(local, (0, size - len(local))) for local in distinct])
        return [x[rows] for x in self._draw(padded, context, all_noise, temperature)]

    def _batches(self, count: int, width: int) -> Iterator[tuple[int, int]]:
        """Starts and sizes that cover `count` blocks, padded where that is cheaper than a split."""
        sizes, start = self._sizes[width], 0
        while (left := count - start) > 0:
            size = max((s for s in sizes if (s - left) * width <= _PASS_COST), default=sizes[0])
            size = min([s for s in sizes if left <= s <= size] or [size])
            yield start, size
            start += size

    def _run(self, blocks: list[list[Block]], size: int, width: int) -> jax.Array:
        rows, start, count = np.zeros((3, len(blocks) * size), np.int32)
        tokens = np.zeros((len(rows), width), np.int32)
        for device, of_device in enumerate(blocks):
            for i, block in enumerate(of_device, device * size):
                rows[i], start[i], count[i] = block.row, block.start, len(block.tokens)
                tokens[i, : count[i]] = block.tokens
        batch = decoding.Blocks(self._cache.slots[rows], start, tokens, count)  # type: ignore[arg-type]
        hidden, self._kv = decoding.extend(self._forward, self._weights, self._kv, batch)
        return hidden

    def _draw(self, rows: np.ndarray, context: Any, noise: Any, temperature: float) -> Any:
        """A token for every row. Each is drawn from one of `rows`, which `context` indexes."""
        size, hidden = len(self._hidden), self._hidden[rows.ravel()]
        inputs = hidden, np.full(size, noise, np.float32), np.full(size, context, np.int32)
        drawn = self._next_token(self._weights.unembedding, np.float32(temperature), *inputs)
        return [np.asarray(x) for x in drawn]


_unstack_layers = jax.jit(decoding.unstack_layers, static_argnums=0)


@functools.cache
def _compiled(arch: Architecture, devices: Devices) -> tuple[decoding.ForwardFns, Any, Any]:
    def sharded(function: Callable[..., Any], *specs: PartitionSpec) -> Any:
        return jax.shard_map(
            function, mesh=mesh(devices), in_specs=specs, out_specs=_SPLIT, check_vma=False
        )

    def empty_cache(slots: int) -> Any:
        return sharded(lambda: decoding.empty_cache(arch, slots))()

    # One small program serves every layer. All of them in one would take as many times longer to
    # compile, for each batch size.
    embed, layer, norm = decoding.forward_fns(arch)
    forward = decoding.ForwardFns(
        jax.jit(sharded(embed, _WHOLE, _WHOLE, _SPLIT)),
        jax.jit(sharded(layer, _WHOLE, _SPLIT, _SPLIT, _SPLIT), donate_argnums=1),
        jax.jit(sharded(norm, _WHOLE, _SPLIT)),
    )
    next_token = sharded(functools.partial(decoding.next_token, arch), *[_WHOLE] * 2, *[_SPLIT] * 3)
    return forward, jax.jit(next_token), jax.jit(empty_cache, static_argnums=0)
