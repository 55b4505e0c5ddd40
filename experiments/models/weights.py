"""Weights to and from safetensors files, under transformers' names, a tensor at a time."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.initialization import weight_shapes
from turnax.algos.policy.layers import FROZEN_LORA
from turnax.algos.policy.transformer import Variables
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.files import read_json_object, write_json
from turnax.experiments.core.lazy import LazyArray, as_float32, stacked
from turnax.experiments.models.expert_tensors import with_experts_apart, with_experts_stacked
from turnax.experiments.models.families.family import Family, WeightPath, layers_of
from turnax.experiments.models.hf_config import family_of

FILE_BYTES = 2 * 10**9  # the most that is held, and written to one file

_HEAD, _EMBEDDINGS = "lm_head.weight", "model.embed_tokens.weight"
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# Some files store these although they follow from the rest.
_DERIVED = ("rotary_emb.inv_freq", _HEAD)
_DTYPES = {"F32": np.float32, "BF16": jnp.bfloat16, "F16": np.float16, "F64": np.float32}


def read_weights(folder: Path, arch: Architecture) -> Variables:
    """Lazily, in the files' dtype, and with a list for each weight of the layers."""
    family = family_of(arch.family)
    stored = stored_tensors(folder, family)
    params = {}
    if arch.tied_embeddings and _HEAD in stored:
        stored.setdefault(_EMBEDDINGS, stored[_HEAD])
    missing = []
    for path, x in flatten_dict(weight_shapes(arch)["params"]).items():
        names = _names(family, path, x, len(arch.period))
        shape = x.shape[1:] if path[0] == "layers" else x.shape
        missing += [name for name in names if name not in stored]
        for name in (name for name in names if name in stored and stored[name].shape != shape):
            raise UserError(
                f"{name} in {folder} has shape {stored[name].shape}, "
                f"and its config.json says {shape}"
            )
        found = [stored.pop(name, None) for name in names]
        params[path] = found if path[0] == "layers" else found[0]
    for name in (name for name in stored if not name.endswith(_DERIVED)):
        raise UserError(f"{folder} has a weight, {name}, that its config.json does not")
    if missing:
        raise UserError(f"{folder} lacks {len(missing)} weights, such as {missing[0]}")
    return {"params": unflatten_dict(params)}


def has_weights(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (_SINGLE, _INDEX))


def has_own_head(folder: Path, arch: Architecture) -> bool:
    """Whether the folder stores an output layer that differs from its embeddings."""
    if not has_weights(folder):
        return False
    stored: dict[str, Any] = stored_tensors(folder, family_of(arch.family))
    has_both = _HEAD in stored and _EMBEDDINGS in stored
    return has_both and not np.array_equal(stored[_HEAD], stored[_EMBEDDINGS])


def stored_tensors(folder: Path, family: Family) -> dict[str, LazyArray]:
    """Reads the tensors of the text model lazily, under the names that it has when alone."""
    if not has_weights(folder):
        raise UserError(f"{folder} has no model.safetensors. No other weight format is read.")
    files = [_SINGLE]
    if not (folder / _SINGLE).is_file():
        files = sorted(set(read_json_object(folder / _INDEX).get("weight_map", {}).values()))
    tensors = {
        family.text_name(name): tensor
        for file in files
        for name, tensor in read_tensors(folder / file, family.is_text).items()
    }
    return with_experts_stacked(tensors)


def read_tensors(
    path: Path, is_wanted: Callable[[str], bool] = lambda _: True
) -> dict[str, LazyArray]:
    """Reads one safetensors file lazily."""
    tensors = {}
    with _opened(path) as file:
        for key in filter(is_wanted, file.keys()):
            header, read = file.get_slice(key), functools.partial(_read, path, key)
            if (dtype := _DTYPES.get(header.get_dtype())) is None:
                raise UserError(f"{key} in {path} is quantised, as {header.get_dtype()}")
            tensors[key] = LazyArray(tuple(header.get_shape()), np.dtype(dtype), read)
    return tensors


def write_weights(folder: Path, arch: Architecture, variables: Variables) -> None:
    """Writes the `params` collection, each weight in the dtype that it has."""
    from huggingface_hub import split_state_dict_into_shards_factory

    family = family_of(arch.family)
    tensors = dict(_named(family, variables, "params", len(arch.period)))
    if family.splits_experts:
        tensors = with_experts_apart(tensors)
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda x: x.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=FILE_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        part = {name: np.ascontiguousarray(tensors[name]) for name in names}
        save_file(part, folder / file, metadata={"format": "pt"})
        del part
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / _INDEX, index)


def fingerprint(variables: Variables) -> str:
    """Tells one set of weights and frozen adapters from another, by a sample of each array."""

    def sample(x: np.ndarray) -> bytes:
        return x.ravel()[:: max(x.size // 1024, 1)].astype(np.float32).tobytes()

    family = family_of("llama")  # the names only put the arrays in order
    arrays = [*_named(family, variables, "params", 1), *_named(family, variables, FROZEN_LORA, 1)]
    samples = sorted((name, sample(np.asarray(x))) for name, x in arrays)
    return hashlib.sha256(b"".join(data for _, data in samples)).hexdigest()[:16]


def by_layer(variables: Variables) -> Variables:
    """For weights that will not train: a list for each weight of the layers."""
    return _map(variables, lambda x: [x[i] for i in range(_count(x))], lambda x: x)


def trainable(variables: Variables) -> Variables:
    """Stacks `params` over layers in float32, since small updates would round away in bfloat16."""

    def stack(x: Any) -> Any:
        return stacked(list(map(as_float32, x))) if isinstance(x, list) else x

    return variables | _map({"params": variables["params"]}, stack, as_float32)


def _map(variables: Variables, of_layers: Any, of_others: Any) -> Variables:
    flat = flatten_dict(variables).items()
    return dict(
        unflatten_dict({p: (of_layers if "layers" in p else of_others)(x) for p, x in flat})
    )


def _count(layers: Any) -> int:
    return len(layers) if isinstance(layers, list) else int(layers.shape[0])


def _named(
    family: Family, variables: Variables, collection: str, period: int
) -> Iterator[tuple[str, Any]]:
    for path, x in flatten_dict(by_layer(variables.get(collection, {}))).items():
        arrays = x if path[0] == "layers" else [x]
        yield from zip(_names(family, path, x, period), arrays, strict=True)


def _names(family: Family, path: WeightPath, x: Any, period: int) -> list[str]:
    """Lists the names of one weight in the files, where each layer has its own."""
    if path[0] != "layers":
        return [family.weight_name(path, None)]
    return [family.weight_name(path, layer) for layer in layers_of(path, _count(x), period)]


def _read(path: Path, key: str) -> Any:
    with _opened(path) as file:  # anew each time, or the pages that were read would stay mapped
        return file.get_tensor(key)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError, TypeError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
