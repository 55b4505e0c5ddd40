"""An H100 as XLA's compiler sees it. `make test-gpu-compile` shows what must be installed."""

from typing import Any

import jax
from jax.experimental import topologies

from turnax.experiments.core.devices import Devices

MEMORY = 84_942_979_072  # bytes, of which JAX takes three quarters by default
PEAK_FLOPS = 989e12  # in dense bfloat16

_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": MEMORY,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 1024,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "threads_per_block_limit": 1024,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }",
}
# Choosing between kernels by timing them needs a device, so every matmul goes to cuBLAS.
_WITHOUT_A_DEVICE = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def h100_devices(count: int) -> Devices:
    """Returns devices that can be compiled for, and cannot run anything."""
    jax.devices()  # which loads the CUDA plug-in
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    description = (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "H100" '
        "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 22 }"
    )
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=description, topology=f"1x1x{count}"
    )
    return tuple(topology.devices)


def compiled(lowered: Any, **flags: Any) -> Any:
    return lowered.compile(_WITHOUT_A_DEVICE | flags)
