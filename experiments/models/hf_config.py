"""Finds the family of a transformers `config.json`, and refuses what no family here computes."""

import pkgutil

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.attention import AttentionSpec
from turnax.algos.policy.rope import Yarn
from turnax.experiments.core.errors import UserError
from turnax.experiments.models.families.family import Family, HFConfig, Multimodal, Unsupported
from turnax.experiments.models.families.parts import ImpossibleSizes

FAMILIES = {  # by `model_type`, each as its file in `families/` and its name there
    "llama": "llama:LLAMA",
    "qwen2": "qwen:QWEN2",
    "qwen3": "qwen:QWEN3",
    "qwen3_moe": "qwen3_moe:QWEN3_MOE",
    "qwen3_5_text": "qwen3_5:QWEN3_5",
    "qwen3_5_moe_text": "qwen3_5:QWEN3_5_MOE",
    "granite": "granite:GRANITE",
    "granitemoe": "granite:GRANITE_MOE",
    "granitemoehybrid": "granite:GRANITE4",
    "mistral": "mistral:MISTRAL",
    "ministral": "mistral:MISTRAL",
    "smollm3": "smollm3:SMOLLM3",
    "gemma3_text": "gemma3:GEMMA3",
}
# Keys that are refused in any family if they are set.
_REFUSED = {
    "quantization_config": "its weights are quantised",
    "use_bidirectional_attention": "it sets use_bidirectional_attention",
    "per_layer_config": "its layers differ, by per_layer_config",
    "final_logit_softcapping": "it caps its logits",
    "attn_logit_softcapping": "it caps its attention scores",
}


def family_of(model_type: str) -> Family:
    """Imports the family of one of `FAMILIES`."""
    path = f"turnax.experiments.models.families.{FAMILIES[model_type]}"
    family: Family = pkgutil.resolve_name(path)
    return family


def multimodal_of(config: HFConfig) -> Multimodal | None:
    """Says where the text model is, if this is the config of a model that reads more than text."""
    if str(config.get("model_type")) in FAMILIES:
        return None
    for family in map(family_of, FAMILIES):
        if family.multimodal and family.multimodal.model_type == config.get("model_type"):
            return family.multimodal
    return None


def text_config(config: HFConfig) -> HFConfig:
    """Returns the config of the text model alone."""
    multimodal = multimodal_of(config)
    if multimodal and isinstance(config.get("text_config"), dict):
        return multimodal.text_config(config)
    return config


def read_architecture(config: HFConfig, source: str) -> Architecture:
    try:
        return _architecture(text_config(config))
    except Unsupported as reason:
        raise UserError(f"unsupported architecture in {source}: {reason}") from None
    except ImpossibleSizes as reason:
        raise UserError(f"the config.json of {source} has impossible sizes: {reason}") from None
    except KeyError as error:
        raise UserError(f"the config.json of {source} has no {error}") from None
    except (UserError, TypeError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise UserError(f"the config.json of {source} has a bad value: {error}") from None


def context_length(config: HFConfig, arch: Architecture) -> int:
    """YaRN lengthens the context, although those who turn it on leave the config's length alone."""
    mixers = (block.mixer for block in arch.period if isinstance(block.mixer, AttentionSpec))
    scalings = (kind.rope_scaling for mixer in mixers for kind in mixer.layer_types)
    lengths = [
        x.factor * x.original_max_position_embeddings for x in scalings if isinstance(x, Yarn)
    ]
    return int(max([config.get("max_position_embeddings") or 2048, *lengths]))


def _architecture(config: HFConfig) -> Architecture:
    name = config.get("model_type")
    if name not in FAMILIES:
        raise Unsupported(f"its model_type is {name!r}, not one of {', '.join(FAMILIES)}")
    for key, reason in _REFUSED.items():
        if config.get(key):
            raise Unsupported(reason)
    if not config.get("is_causal", True):
        raise Unsupported("its attention is not causal, by is_causal")
    family = family_of(name)
    return family.architecture({**family.defaults, **config})
