"""Starts JAX as a training run's config asks."""

import os

import jax
from jax._src.xla_bridge import backends_are_initialized

from turnax.experiments.config.schema import Config
from turnax.experiments.core.devices import Devices, choose_devices
from turnax.experiments.core.errors import UserError

# XLA then sorts a scatter's updates before it adds them, and chooses no kernel by timing it.
_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"


def training_devices(config: Config) -> Devices:
    """XLA reads its flags once, so `deterministic` has to be arranged before anything runs."""
    flags = os.environ.get("XLA_FLAGS", "").split()
    if config.deterministic and _DETERMINISTIC not in flags:
        if not backends_are_initialized():
            os.environ["XLA_FLAGS"] = " ".join([*flags, _DETERMINISTIC])
        elif jax.default_backend() == "gpu":
            raise UserError(
                "deterministic=true comes too late, since this process has already used the GPU. "
                f"Start it with XLA_FLAGS={_DETERMINISTIC}."
            )
    return choose_devices(config.devices)
