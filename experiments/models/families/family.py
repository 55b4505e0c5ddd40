"""What a family says about its models."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from turnax.algos.policy.architecture import Architecture

HFConfig = dict[str, Any]  # a transformers `config.json`
WeightPath = tuple[str, ...]  # in a collection, such as `("layers", "q_proj", "weight")`


class Unsupported(Exception):
    """A config asks for something that is not computed here. The message says what."""


@dataclasses.dataclass(frozen=True)
class Multimodal:
    """How a family's text model lies inside a larger one, from which it is read alone."""

    model_type: str  # of the larger model
    text_config: Callable[[HFConfig], HFConfig]
    text_prefix: str  # which the names of the text model's tensors have in them
    other_prefixes: tuple[str, ...]  # of the tensors that are left out
    loads_whole: bool = True  # whether transformers' `AutoModelForCausalLM` loads the larger model


@dataclasses.dataclass(frozen=True)
class Family:
    architecture: Callable[[HFConfig], Architecture]
    # transformers' values for the keys that a config may leave out.
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # What a layer's modules are called in the files, where that is not as in Llama's. A key such
    # as `decay.A_log` names one weight alone.
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    splits_experts: bool = False  # whether its files have three matrices for each expert
    multimodal: Multimodal | None = None

    def weight_name(self, path: WeightPath, layer: int | None) -> str:
        """Names a weight as the family's files do. One of the layers needs its layer's number."""
        if path[0] != "layers":
            return ".".join(path if path[0] == "lm_head" else ["model", *path])
        module, kind = path[-2:]
        of_module = f"{self.names.get(module) or _llama_name(module)}.{kind}"
        return f"model.layers.{layer}.{self.names.get(f'{module}.{kind}', of_module)}"

    def text_name(self, name: str) -> str:
        """Returns the name that a stored tensor or module has in the text model alone."""
        return name.replace(self.multimodal.text_prefix, "") if self.multimodal else name

    def is_text(self, name: str) -> bool:
        """Tells whether a stored tensor belongs to the text model."""
        others = self.multimodal.other_prefixes if self.multimodal else ()
        return not any(prefix in name for prefix in others)


def layers_of(path: WeightPath, repeats: int, period: int) -> range:
    """Lists the layers whose weights are stacked at a path, which may go through `block_N`."""
    block = int(path[1].removeprefix("block_")) if path[1].startswith("block_") else 0
    return range(block, block + repeats * period, period)


def _llama_name(module: str) -> str:
    if module.startswith(("gate_", "up_", "down_")):
        return f"mlp.{module}"
    return module if module.endswith("layernorm") else f"self_attn.{module}"
