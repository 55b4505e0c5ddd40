"""Low-rank adapters (arXiv 2106.09685) on every projection of every layer."""

import jax
import jax.numpy as jnp

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.transformer import Variables, init_variables


def init_adapters(arch: Architecture, key: jax.Array) -> Variables:
    """Adapters that leave the model as it is."""
    # Under jit the base weights, which nothing uses, are never made.
    return {"lora": jax.jit(lambda: init_variables(arch, key)["lora"])()}


def merge_adapters(arch: Architecture, variables: Variables) -> Variables:
    """The weights of a model without adapters that computes the same function."""
    layers = dict(variables["params"]["layers"])
    for name, adapter in variables.get("lora", {}).get("layers", {}).items():
        change = arch.lora_scale * jnp.matmul(adapter["up"], adapter["down"], precision="highest")
        layers[name] = {**layers[name], "weight": layers[name]["weight"] + change}
    return {"params": {**variables["params"], "layers": layers}}
