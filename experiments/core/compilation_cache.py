"""Keeps compiled programs on disk, so that a second run of the same shapes starts sooner."""

import os
import zlib

import jax
from jax.experimental.compilation_cache import compilation_cache

from turnax.experiments.core.devices import cpu_flags
from turnax.experiments.core.files import cache_folder

_MAX_BYTES = 2 * 10**9


def use_compilation_cache() -> None:
    """Unless the user has named a folder to JAX, or the usual place cannot be written."""
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        return
    # The machines of a cluster share a home, and one's code may use instructions another lacks.
    machine = f"{zlib.crc32(' '.join(sorted(cpu_flags())).encode()):08x}"
    try:
        folder = cache_folder() / machine
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def compile_alike_on_all_hosts() -> None:
    """Turns off even a user's cache, which JAX writes for the first host alone.

    A host that loads a program leaves GPU hosts that compile it waiting for its share of the
    autotuning. On CPUs, in jax 0.12, an update that was loaded by only some hosts never ends.
    """
    if jax.process_count() > 1 and jax.default_backend() != "tpu":
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
