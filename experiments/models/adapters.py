"""LoRA adapters apart from training: freezing, joining, merging and storing them."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors.numpy import save_file

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.layers import FROZEN_LORA
from turnax.algos.policy.transformer import Variables
from turnax.experiments.core.lazy import LazyArray
from turnax.experiments.models.weights import by_layer, fingerprint, read_tensors


class Adapter(NamedTuple):
    """Adds `(up * scale) @ down` to the weight of one projection in one layer."""

    down: np.ndarray  # [rank, inputs]
    up: np.ndarray  # [outputs, rank]
    scale: np.ndarray  # [rank]


Adapters = Mapping[str, Sequence[Adapter]]  # by projection, and then by repeat of the period


def modules_of(collection: Variables) -> dict[str, dict[str, Any]]:
    """Finds the layers' modules, by names such as `q_proj`, or `block_3.q_proj` in a period."""

    def is_module(_: Any, node: dict[str, Any]) -> bool:
        return not any(isinstance(child, dict) for child in node.values())

    layers = collection.get("layers")
    return dict(flatten_dict(layers, is_leaf=is_module, sep=".")) if layers else {}


def joined(adapters: Sequence[Adapter]) -> Adapter:
    """Returns one adapter that adds what all of these do. Its rank is the sum of theirs."""
    return Adapter(
        down=np.concatenate([adapter.down for adapter in adapters], axis=0),
        up=np.concatenate([adapter.up for adapter in adapters], axis=1),
        scale=np.concatenate([adapter.scale for adapter in adapters]),
    )


def all_adapters(arch: Architecture, variables: Variables) -> Adapters:
    """Reads a policy's frozen and trained adapters, and joins them into one for each weight."""
    frozen = modules_of(by_layer(variables.get(FROZEN_LORA, {})))
    trained = modules_of(by_layer(variables.get("lora", {})))
    trained_scale = np.full(arch.lora_rank, arch.lora_scale, np.float32)

    def of_layer(name: str, i: int) -> Adapter:
        parts = []
        if name in frozen:
            parts.append(Adapter(*(np.asarray(frozen[name][key][i]) for key in Adapter._fields)))
        if name in trained:
            down, up = (np.asarray(trained[name][key][i]) for key in ("down", "up"))
            parts.append(Adapter(down, up, trained_scale))
        return joined(parts)

    names = sorted({*frozen, *trained})
    return {name: [of_layer(name, i) for i in range(arch.repeats)] for name in names}


def as_frozen(adapters: Adapters) -> Variables:
    """Returns the `frozen_lora` collection of these adapters, or nothing if there are none."""
    lists = {
        (FROZEN_LORA, "layers", *name.split("."), key): [
            getattr(adapter, key) for adapter in layers
        ]
        for name, layers in adapters.items()
        for key in Adapter._fields
    }
    return dict(unflatten_dict(lists))


def freeze_adapters(arch: Architecture, variables: Variables) -> Variables:
    """Returns the same policy with all its adapters frozen, so that training can begin anew."""
    return {"params": variables["params"]} | as_frozen(all_adapters(arch, variables))


def merge_adapters(arch: Architecture, variables: Variables) -> Variables:
    """Lazily computes the weights of a model that is the same in float32, and has no adapters."""

    def plus(weight: Any, up: Any, down: Any, scale: Any) -> np.ndarray:
        change = jnp.matmul(np.asarray(up), np.asarray(down), precision="highest")
        return np.asarray(np.asarray(weight, np.float32) + scale * change)

    def plus_frozen(weight: Any, up: Any, down: Any, scale: Any) -> np.ndarray:
        return plus(weight, np.asarray(up) * np.asarray(scale), down, 1.0)

    def lazily(function: Any, weight: Any, *adapter: Any) -> LazyArray:
        read = functools.partial(function, weight, *adapter)
        return LazyArray(weight.shape, np.dtype(np.float32), read)

    variables = by_layer(variables)
    layers = modules_of(variables["params"])
    for name, own in modules_of(variables.get(FROZEN_LORA, {})).items():
        parts = zip(layers[name]["weight"], own["up"], own["down"], own["scale"], strict=True)
        layers[name]["weight"] = [lazily(plus_frozen, *part) for part in parts]
    for name, own in modules_of(variables.get("lora", {})).items():
        pairs = zip(layers[name]["weight"], own["up"], own["down"], strict=True)
        layers[name]["weight"] = [lazily(plus, *pair, arch.lora_scale) for pair in pairs]
    return {"params": variables["params"]}


def write_frozen(path: Path, variables: Variables) -> None:
    """Stores the frozen adapters exactly, which PEFT's one scale for each weight cannot."""
    lists = flatten_dict(variables[FROZEN_LORA], sep=".")
    save_file({name: np.stack(layers) for name, layers in lists.items()}, path)


def read_frozen(path: Path) -> Variables:
    lists = {name: list(np.asarray(stack)) for name, stack in read_tensors(path).items()}
    return {FROZEN_LORA: unflatten_dict(lists, sep=".")}


def policy_fingerprint(arch: Architecture, variables: Variables) -> str:
    """Tells one policy from another by its weights and all its adapters."""
    return fingerprint(freeze_adapters(arch, variables))
