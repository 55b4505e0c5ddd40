"""Which devices a run uses."""

import contextlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from turnax.algos.policy.sharding import AXIS
from turnax.experiments.core.errors import UserError

Devices = tuple[Any, ...]


def choose_devices(count: int | None, cpu_default: int = 1) -> Devices:
    """`count` of this host's devices; by default every accelerator, or `cpu_default` CPU ones."""
    if (wanted := count or cpu_default) > max(jax.config.jax_num_cpu_devices, 1):  # type: ignore[attr-defined]
        with contextlib.suppress(RuntimeError):  # too late once JAX has run anything
            jax.config.update("jax_num_cpu_devices", wanted)
    devices = tuple(jax.local_devices())
    on_cpu = devices[0].platform == "cpu"
    if count is None:
        return devices[:cpu_default] if on_cpu else devices
    if count > len(devices):
        hint = f" Set JAX_NUM_CPU_DEVICES={count} before JAX starts." if on_cpu else ""
        raise UserError(f"devices={count}, but JAX has {len(devices)}.{hint}")
    return devices[:count]


def on_all_hosts(devices: Devices) -> Devices:
    """These devices, and as many of each other host's."""
    hosts = [jax.local_devices(host)[: len(devices)] for host in range(jax.process_count())]
    hosts[jax.process_index()] = list(devices)
    return tuple(device for of_host in hosts for device in of_host)


def mesh(devices: Devices) -> Mesh:
    return Mesh(np.array(devices), AXIS)


def memory_limit(device: Any) -> int | None:
    """The bytes that an accelerator may use. A CPU reports none."""
    limit: int | None = (device.memory_stats() or {}).get("bytes_limit")
    return limit


def peak_gb(devices: Devices) -> float | None:
    """The most that any of them has held, where the backend reports it."""
    peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in devices]
    return float(max(peaks)) / 1e9 or None


def cpu_flags() -> frozenset[str]:
    """The instruction sets of this machine, where Linux lists them."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(("flags", "Features")):
                return frozenset(line.split()[2:])
    return frozenset()
