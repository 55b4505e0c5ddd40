"""Picks the precision and the attention kernel that suit a model on a kind of device."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.attention import AttentionSpec
from turnax.algos.policy.compute import ComputeConfig, Precision, TreeKernel
from turnax.algos.policy.inputs import one_sequence
from turnax.algos.policy.kv_pool import KV
from turnax.algos.policy.tree_attention import attend_tree
from turnax.experiments.config.schema import Config
from turnax.experiments.core.devices import Devices, cpu_flags, memory_limit, on_all_hosts
from turnax.experiments.core.errors import describe
from turnax.experiments.models.memory import within_memory
from turnax.experiments.models.model import Model

_log = logging.getLogger(__name__)
_KERNELS: dict[str, TreeKernel] = {"gpu": "cudnn", "tpu": "splash"}
_MOST_UNROLLED = 4  # layers of a small model. More would take too long to compile for training
_LARGE = 10**9  # weights, above which a model leaves a laptop less memory to spare


def preferred_compute(
    arch: Architecture, precision: Precision | Literal["auto"], platform: str
) -> ComputeConfig:
    on_cpu = platform == "cpu"
    if precision == "auto":
        pays = not on_cpu or (not arch.is_small and {"avx512_bf16", "amx_bf16"} & cpu_flags())
        precision = "bfloat16" if pays else "float32"
    unroll = arch.is_small and arch.layers <= _MOST_UNROLLED
    if on_cpu:
        spare = 6 * 10**8 if arch.matmul_weights > _LARGE else ComputeConfig.spare_bytes
        return ComputeConfig(dtype=precision, unroll=unroll, spare_bytes=spare, cache_bytes=spare)
    return ComputeConfig(
        dtype=precision,
        tile=1024,
        tree_attention=_KERNELS.get(platform, "xla") if precision == "bfloat16" else "xla",
        unroll=unroll,
        caches_rows=True,
        batches_experts=True,
        keeps_rounded=precision == "bfloat16",
    )


def choose_compute(
    arch: Architecture, precision: Precision | Literal["auto"], device: Any
) -> ComputeConfig:
    """What is preferred there, less a library's kernel that fails a trial on the device."""
    compute = preferred_compute(arch, precision, device.platform)
    is_library = compute.tree_attention in _KERNELS.values()
    if is_library and (problem := _try_kernel(arch, compute, device)):
        _log.warning("warning: %s attention is not used: %s", compute.tree_attention, problem)
        return without_library_kernel(compute)
    return compute


def without_library_kernel(compute: ComputeConfig) -> ComputeConfig:
    """Returns what is used in place of a kernel that needs its device."""
    return dataclasses.replace(compute, tree_attention="xla") if compute.tree_attention else compute


def attention_error(
    kernel: Callable[..., jax.Array], spec: AttentionSpec, compute: ComputeConfig, device: Any
) -> float:
    """How far a kernel's result and gradients are from plain attention's, in relative norm."""
    tokens, rng = 160, np.random.default_rng(0)
    queries = rng.standard_normal((1, tokens, spec.heads, spec.head_dim), np.float32)
    pools = rng.standard_normal((2, 2, spec.kv_heads, tokens, spec.head_dim), np.float32)
    inputs = jax.device_put((queries, KV(*pools[0]), KV(*pools[1])), device)

    def tried(queries: jax.Array, pool: KV, prefix: KV) -> jax.Array:
        return kernel(queries, pool, one_sequence(queries[0, :, 0, 0]).view, prefix, compute)

    def plain(queries: jax.Array, pool: KV, prefix: KV) -> jax.Array:
        keys, values = (
            jnp.repeat(jnp.hstack(pair), spec.heads // spec.kv_heads, axis=0)
            for pair in zip(prefix, pool, strict=True)
        )
        scores = jnp.einsum("qhd,hkd->hqk", queries[0], keys, precision="highest")
        visible = np.tri(tokens, 2 * tokens, tokens, dtype=bool)
        weights = jax.nn.softmax(scores * spec.head_dim**-0.5, where=visible)
        return jnp.einsum("hqk,hkd->qhd", weights, values, precision="highest")[None]

    def run(attention: Callable[..., jax.Array]) -> list[np.ndarray]:
        def both_ways(*inputs: Any) -> Any:
            out, backward = jax.vjp(attention, *inputs)
            return out, backward(inputs[0])

        return list(jax.tree.leaves(jax.device_get(jax.jit(both_ways)(*inputs))))

    pairs = zip(run(tried), run(plain), strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def _try_kernel(arch: Architecture, compute: ComputeConfig, device: Any) -> str | None:
    """Kernels refuse some head sizes, devices and drivers, and only say so when they run."""
    specs = [block.mixer for block in arch.period if isinstance(block.mixer, AttentionSpec)]
    try:
        agrees = all(attention_error(attend_tree, x, compute, device) < 0.05 for x in specs)
    except Exception as error:  # each layer between here and the driver has its own kinds
        return describe(error)
    return None if agrees else "its results differ from plain attention's"


def on_devices(model: Model, config: Config, devices: Devices, trains: bool = False) -> Model:
    """The model with the arithmetic that the config asks for on these devices."""
    compute = choose_compute(model.arch, config.precision, devices[0])
    if limit := memory_limit(devices[0]):
        count = len(on_all_hosts(devices))
        compute = within_memory(compute, model.arch, config, count, limit, trains)
    return dataclasses.replace(model, compute=compute)
