"""Reads and writes LoRA adapters in the files of Hugging Face's PEFT library."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.initialization import weight_shapes
from turnax.experiments.config.validation import checked
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.files import read_json_object, write_json
from turnax.experiments.models.adapters import Adapter, Adapters, joined, modules_of
from turnax.experiments.models.families.family import layers_of
from turnax.experiments.models.hf_config import family_of
from turnax.experiments.models.origin import Origin
from turnax.experiments.models.weights import read_tensors

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_TENSOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_[AB]\.weight")
_DEFAULT_TARGETS = ["q_proj", "v_proj"]  # PEFT's, for the families that have any
# With these values, an adapter is plain LoRA on an unchanged base. PiSSA, for one, changes it.
_PLAIN: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
# These leave the outputs as they are.
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config"),
    *("fan_in_fan_out", "ensure_weight_tying", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "loftq_config"),
}


@dataclasses.dataclass(frozen=True)
class AdapterConfig:
    """The keys of `adapter_config.json` that are honoured, with PEFT's defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: int = 8
    lora_alpha: float = 8.0
    use_rslora: bool = False
    rank_pattern: dict[str, int] = dataclasses.field(default_factory=dict)
    alpha_pattern: dict[str, float] = dataclasses.field(default_factory=dict)
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None

    def adapts(self, module: str) -> bool:
        """Tells whether PEFT gives a projection an adapter. It ignores the tensors of any other."""
        if self.exclude_modules and _is_among(self.exclude_modules, module):
            return False
        targets = _DEFAULT_TARGETS if self.target_modules is None else self.target_modules
        if isinstance(targets, str):
            return targets.lower() == "all-linear" or _is_among(targets, module)
        return module in targets or (_is_among(targets, module) and self._adapts_layer(module))

    def _adapts_layer(self, module: str) -> bool:
        layers, lists = self.layers_to_transform, self.layers_pattern or [r"[^.]*"]
        if layers is None or layers == []:
            return True
        for name in [lists] if isinstance(lists, str) else lists:
            if match := _fullmatch(rf"(?:.*?\.)?{name}\.(?P<layer>\d+)\..*", module):
                return int(match["layer"]) in ([layers] if isinstance(layers, int) else layers)
        return False

    def rank(self, module: str) -> int:
        return int(_first_match(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        alpha, rank = _first_match(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def read_adapter_config(folder: Path, name: str) -> AdapterConfig:
    """Refuses every setting that is in use and is not known to be plain LoRA."""
    honoured = {}
    for key, value in read_json_object(folder / ADAPTER_CONFIG).items():
        if key in AdapterConfig.__dataclass_fields__:
            is_table = key in ("rank_pattern", "alpha_pattern")
            honoured[key] = {} if value is None and is_table else value
        elif not _is_plain(key, value):
            raise UserError(
                f"unsupported adapter in {name}: it sets {key} to {value!r}. "
                "Merge it with PEFT's merge_and_unload(), and name the merged model."
            )
    config: AdapterConfig = checked(AdapterConfig, honoured, f"{name}: {ADAPTER_CONFIG}")
    if min([config.r, *config.rank_pattern.values()]) < 1:
        raise UserError(f"the {ADAPTER_CONFIG} of {name} has a rank below 1")
    return config


def read_adapter(folder: Path, config: AdapterConfig, arch: Architecture) -> Adapters:
    """Reads the adapters in float32. A projection's layers are padded with zeros to one rank."""
    path = folder / ADAPTER_WEIGHTS
    if not path.is_file():
        raise UserError(f"{folder} has no {ADAPTER_WEIGHTS}. No other weight format is read.")
    family = family_of(arch.family)
    stored = read_tensors(path, family.is_text)
    tensors = {name: x for name, x in stored.items() if not _is_unused(name, config)}
    matches = filter(None, map(_TENSOR.fullmatch, tensors))
    modules = {family.text_name(match["module"]): match["module"] for match in matches}

    def take(module: str, letter: str, shape: tuple[int, int]) -> np.ndarray:
        name = _tensor_name(module, letter)
        if name not in tensors:
            raise UserError(f"{path} lacks {name}")
        if tensors[name].shape != shape:
            raise UserError(
                f"{name} in {path} has shape {tensors[name].shape}, and its base model and "
                f"{ADAPTER_CONFIG} say {shape}"
            )
        return np.asarray(tensors.pop(name), np.float32)

    def adapter_of(module: str | None, outputs: int, inputs: int) -> Adapter:
        if module is None:
            return _zeros(outputs, inputs, 0)
        rank = config.rank(module)
        down, up = take(module, "A", (rank, inputs)), take(module, "B", (outputs, rank))
        return Adapter(down, up, np.full(rank, config.scale(module), np.float32))

    adapters = {}
    for name, shape in _projection_shapes(arch).items():
        layers = [adapter_of(modules.get(own), *shape) for own in _module_names(arch, name)]
        if rank := max(len(own.scale) for own in layers):
            adapters[name] = [_padded(own, rank) for own in layers]
    if tensors:
        raise UserError(
            f"unsupported adapter in {folder}: it has {min(tensors)}, and only the LoRA matrices "
            "of its base model's attention and MLP projections are read"
        )
    if not adapters:
        raise UserError(f"{path} has no adapter for the text model that its config targets")
    return adapters


def write_adapter(folder: Path, arch: Architecture, adapters: Adapters, base: Origin) -> None:
    """Writes one rank and one scale for all the weights, so that a reader needs no patterns."""
    scale = arch.lora_scale
    rank = max(len(layers[0].scale) for layers in adapters.values())
    start = "model.language_model." if base.is_multimodal else "model."
    tensors = {}
    ends: dict[str, None] = {}  # of the modules' names, in order
    for name, layers in adapters.items():
        for in_text_model, own in zip(_module_names(arch, name), layers, strict=True):
            padded = _padded(own, rank)
            module = start + in_text_model.removeprefix("model.")
            ends[module.rpartition(".")[2]] = None
            tensors[_tensor_name(module, "A")] = padded.down
            tensors[_tensor_name(module, "B")] = padded.up * (padded.scale / scale)
    contiguous = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    save_file(contiguous, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})

    targets: str | list[str] = list(ends)
    if base.is_multimodal:  # whose vision model has projections of the same names
        targets = rf"{re.escape(start)}.*\.({'|'.join(ends)})"
    alpha = round(scale * rank, 12)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": targets,
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, config)


def _is_plain(key: str, value: Any) -> bool:
    if key in _PLAIN:
        return value in _PLAIN[key]
    return key in _WITHOUT_EFFECT or value in (None, False, [], {})


def _is_unused(tensor: str, config: AdapterConfig) -> bool:
    match = _TENSOR.fullmatch(tensor)
    return match is not None and not config.adapts(match["module"])


def _is_among(modules: str | list[str], module: str) -> bool:
    """To PEFT, one text is a pattern for a whole name, and a list holds the ends of names."""
    if isinstance(modules, str):
        return _fullmatch(modules, module) is not None
    return any(f".{module}".endswith(f".{end}") for end in modules)


def _fullmatch(pattern: str, module: str) -> re.Match[str] | None:
    try:
        return re.fullmatch(pattern, module)
    except re.error as error:
        raise UserError(f"{ADAPTER_CONFIG} has a bad pattern, {pattern!r}: {error}") from None


def _module_names(arch: Architecture, projection: str) -> list[str]:
    """Returns transformers' full names for a projection, such as `q_proj`, in each repeat."""
    family, path = family_of(arch.family), ("layers", *projection.split("."), "weight")
    layers = layers_of(path, arch.repeats, len(arch.period))
    return [family.weight_name(path, layer).removesuffix(".weight") for layer in layers]


def _tensor_name(module: str, letter: str) -> str:
    return f"base_model.model.{module}.lora_{letter}.weight"


def _first_match(patterns: dict[str, Any], module: str, default: float) -> float:
    """Returns the value of the first pattern that matches the end of the name, as PEFT does."""
    for pattern, value in patterns.items():
        if _fullmatch(rf"(.*\.)?({pattern})", module):
            return float(value)
    return default


def _projection_shapes(arch: Architecture) -> dict[str, tuple[int, int]]:
    adapted = modules_of(weight_shapes(dataclasses.replace(arch, lora_rank=1))["lora"])
    return {name: (x["up"].shape[1], x["down"].shape[2]) for name, x in adapted.items()}


def _padded(adapter: Adapter, rank: int) -> Adapter:
    zeros = _zeros(len(adapter.up), adapter.down.shape[1], rank - len(adapter.scale))
    return joined([adapter, zeros])


def _zeros(outputs: int, inputs: int, rank: int) -> Adapter:
    return Adapter(
        down=np.zeros((rank, inputs), np.float32),
        up=np.zeros((outputs, rank), np.float32),
        scale=np.zeros(rank, np.float32),
    )
