"""Moves weights to devices and back, a matrix at a time: whole on each device, or sharded."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from turnax.algos.policy.sharding import AXIS, Shard, gather, is_shard
from turnax.experiments.core import hosts
from turnax.experiments.core.devices import Devices, mesh, on_all_hosts
from turnax.experiments.core.lazy import LazyArray, stacked


def place(tree: Any, devices: Devices, shard: bool = False) -> Any:
    """As `pmap` places its results. `shard` spreads each matrix over every host's devices.

    What is already sharded stays so. A leaf may be lazy, or only a shape, which stays a shape.
    """
    count = len(on_all_hosts(devices)) if shard else 1
    first = hosts.local_slice(count).start

    def put(path: Any, x: Any) -> Any:
        if is_shard(x):
            return x
        is_matrix = np.ndim(x) > 1 and not any(
            word in jax.tree_util.keystr(path) for word in ("norm'", "'bias'")
        )
        return _split(x, devices, count, first) if count > 1 and is_matrix else _copy(x, devices)

    return jax.tree.map_with_path(put, tree, is_leaf=is_shard)


def place_like(tree: Any, like: Any) -> Any:
    """Each leaf where its counterpart is: sharded, whole on devices, or in host memory."""

    def put(x: Any, other: Any) -> Any:
        if is_shard(other):
            first = hosts.local_slice(other.count).start
            return _split(x, _devices_of(other), other.count, first)
        x = np.asarray(x)
        return jax.device_put(x, other.sharding) if isinstance(other, jax.Array) else x

    return jax.tree.map(put, tree, like)


def on_host(tree: Any) -> Any:
    """Whole arrays in place of shards, lazily. Every host must read them, in the same order."""

    def whole(x: Any) -> Any:
        if not is_shard(x):
            return x
        if x.data.ndim == 4:
            return stacked([matrix(x, (slice(None), i)) for i in range(x.data.shape[1])])
        return matrix(x, ())

    def matrix(x: Shard, index: Any) -> LazyArray:
        def read() -> jax.Array:
            hosts.barrier()  # at which another host's failure shows
            return _gathered(x.replace(data=x.data[index]))

        return LazyArray((x.rows, x.data.shape[-1]), x.data.dtype, read)

    return jax.tree.map(whole, tree, is_leaf=is_shard)


def gathered(tree: Any) -> Any:
    """Whole on each of the devices that hold its shards."""
    return jax.tree.map(lambda x: _gathered(x) if is_shard(x) else x, tree, is_leaf=is_shard)


def within_host(tree: Any) -> Any:
    """Sharded over this host's devices alone, which can then work without the other hosts."""

    def own(x: Any) -> Any:
        if not is_shard(x) or x.count == len(devices := _devices_of(x)):
            return x
        return _split(_gathered(x), devices, len(devices), 0) if devices[1:] else _gathered(x)

    return jax.tree.map(own, tree, is_leaf=is_shard)


def by_placement(tree: Any, sharded: Any, whole: Any) -> Any:
    """The tree with one of two values for each leaf, such as `pmap`'s axes."""
    return jax.tree.map(lambda x: sharded if is_shard(x) else whole, tree, is_leaf=is_shard)


def for_each_placement(build: Callable[..., Any]) -> Callable[..., Any]:
    """Caches `build(axes, *static)`, which is then called with a tree in place of its `axes`."""

    @functools.cache
    def cached(structure: Any, *static: Any) -> Any:
        return build(
            by_placement(structure.unflatten([0] * structure.num_leaves), 0, None), *static
        )

    return lambda tree, *static: cached(jax.tree.structure(tree), *static)


def bytes_per_device(tree: Any) -> int:
    def size(x: Any) -> int:
        shape, dtype = (x.data.shape[1:], x.data.dtype) if is_shard(x) else (x.shape, x.dtype)
        return int(np.prod(shape)) * int(dtype.itemsize)

    return sum(map(size, jax.tree.leaves(tree, is_leaf=is_shard)))


def _copy(x: Any, devices: Devices) -> Any:
    sharding = NamedSharding(mesh(devices), PartitionSpec())
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(sharding=sharding)
    # Waiting frees the host's copy before the next is read.
    return jax.block_until_ready(jax.device_put(_loaded(x), sharding))


def _split(x: Any, devices: Devices, count: int, first: int) -> Shard:
    """Gives these devices their runs of rows, which are `first` and on, out of `count`."""
    *layers, rows, columns = x.shape
    size, sharding = -(-rows // count), NamedSharding(mesh(devices), PartitionSpec(AXIS))
    shape = len(devices), *layers, size, columns
    if isinstance(x, jax.ShapeDtypeStruct):
        return Shard(x.update(shape=shape, sharding=sharding), rows, count)
    x, runs = _loaded(x), []
    pad = jnp.pad if isinstance(x, jax.Array) else np.pad  # which copies, so `x` can be freed
    for i, device in enumerate(devices, first):
        run = x[None, ..., i * size : (i + 1) * size, :]
        padding = [(0, 0)] * (run.ndim - 2) + [(0, size - run.shape[-2]), (0, 0)]
        runs.append(jax.device_put(pad(run, padding), device).block_until_ready())
    return Shard(jax.make_array_from_single_device_arrays(shape, sharding, runs), rows, count)


def _loaded(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, LazyArray) else x


def _devices_of(x: Shard) -> Devices:
    sharding: Any = x.data.sharding
    return tuple(sharding.mesh.devices.flat)


def _gathered(x: Shard) -> jax.Array:
    devices = _devices_of(x)
    whole: jax.Array = _gather(devices if x.count == len(devices) else on_all_hosts(devices))(x)
    return whole.block_until_ready()


@functools.cache
def _gather(devices: Devices) -> Any:
    return jax.pmap(gather, AXIS, out_axes=None, devices=devices)
