"""Keeps a process that compiles many programs below Linux's limit on memory maps.

On a CPU, XLA maps three regions for each kernel, and JAX keeps every program that it has compiled.
At `vm.max_map_count`, which is 65,530 by default, no memory can be allocated and no thread started.
"""

import contextlib
import gc
from pathlib import Path

import jax


def forget_programs_if_crowded(share: float = 0.5) -> None:
    """Drops JAX's compiled programs if more than this share of the allowed maps is in use."""
    with contextlib.suppress(OSError):  # other systems have no such files, and no such limit
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        if Path("/proc/self/maps").read_bytes().count(b"\n") > share * limit:
            jax.clear_caches()
            gc.collect()
