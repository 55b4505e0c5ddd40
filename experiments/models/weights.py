"""Weights to and from safetensors files, under transformers' names."""

import hashlib
from collections.abc import Collection, Iterator
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.transformer import Variables, init_variables
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.files import read_json_object

_HEAD, _EMBEDDINGS = "lm_head.weight", "model.embed_tokens.weight"
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# Some files store these although they follow from the rest.
_DERIVED = ("rotary_emb.inv_freq", _HEAD)


def read_weights(folder: Path, arch: Architecture) -> Variables:
    """Float32 weights, whatever the files hold: small updates would round away in bfloat16."""
    shapes = jax.eval_shape(lambda: init_variables(arch, jax.random.key(0)))["params"]
    variables = {"params": jax.tree.map(lambda x: np.empty(x.shape, np.float32), shapes)}
    missing = dict(_named(variables))
    for name, tensor in _tensors(folder):
        if arch.tied_embeddings and name == _HEAD and _EMBEDDINGS in missing:
            name = _EMBEDDINGS if not any(_tensors(folder, {_EMBEDDINGS})) else name
        if name not in missing:
            if not name.endswith(_DERIVED):
                raise UserError(f"{folder} has a weight, {name}, that its config.json does not")
        elif tensor.shape != missing[name].shape:
            raise UserError(
                f"{name} in {folder} has shape {tensor.shape}, "
                f"and its config.json says {missing[name].shape}"
            )
        else:
            missing.pop(name)[...] = tensor
    if missing:
        raise UserError(f"{folder} lacks {len(missing)} weights, such as {next(iter(missing))}")
    return variables


def has_own_head(folder: Path) -> bool:
    """Whether the folder stores an output layer that differs from its embeddings."""
    if not any((folder / name).is_file() for name in (_SINGLE, _INDEX)):
        return False
    heads = (head for _, head in _tensors(folder, {_HEAD}))
    return any(not np.array_equal(x, h) for h in heads for _, x in _tensors(folder, {_EMBEDDINGS}))


def write_weights(folder: Path, variables: Variables) -> None:
    tensors = {name: np.ascontiguousarray(x) for name, x in _named(jax.device_get(variables))}
    save_file(tensors, folder / _SINGLE, metadata={"format": "pt"})


def fingerprint(variables: Variables) -> str:
    """Tells one set of weights from another, by a sample of each."""
    digest = hashlib.sha256()
    for _, x in sorted(_named(jax.device_get(variables)), key=lambda item: item[0]):
        digest.update(x.ravel()[:: max(x.size // 1024, 1)].tobytes())
    return digest.hexdigest()[:16]


def _named(variables: Variables) -> Iterator[tuple[str, np.ndarray]]:
    """Views of the weights, a layer at a time."""
    for path, x in flatten_dict(variables["params"]).items():
        if path[0] != "layers":
            yield ".".join(path if path[0] == "lm_head" else ("model", *path)), x
            continue
        _, module, kind = path
        if module.startswith(("gate_", "up_", "down_")):
            module = f"mlp.{module}"
        elif not module.endswith("layernorm"):
            module = f"self_attn.{module}"
        for i, layer in enumerate(x):
            yield f"model.layers.{i}.{module}.{kind}", layer


def _tensors(folder: Path, only: Collection[str] = ()) -> Iterator[tuple[str, np.ndarray]]:
    index, names = folder / _INDEX, [_SINGLE]
    if not (folder / names[0]).is_file():
        if not index.is_file():
            raise UserError(f"{folder} has no model.safetensors. No other weight format is read.")
        names = sorted(set(read_json_object(index).get("weight_map", {}).values()))
    for name in names:
        try:
            with safe_open(folder / name, framework="numpy") as file:
                for key in file.keys():  # noqa: SIM118 (not a dictionary)
                    if key in only or not only:
                        yield key, file.get_tensor(key)
        except (SafetensorError, OSError, TypeError) as error:
            raise UserError(f"cannot read {folder / name}: {error}") from None
