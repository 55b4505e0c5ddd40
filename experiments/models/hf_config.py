"""Reads a transformers `config.json`, and refuses what the transformer here does not compute."""

from typing import Any

from turnax.algos.policy.architecture import Architecture, RopeScaling
from turnax.experiments.config.validation import checked
from turnax.experiments.core.errors import UserError

FAMILIES = ("llama", "qwen2", "qwen3")


def read_architecture(config: dict[str, Any], source: str) -> Architecture:
    try:
        if reason := _unsupported(config):
            raise UserError(f"unsupported architecture in {source}: {reason}")
        arch: Architecture = checked(Architecture, _fields(config), f"{source}: config.json")
    except KeyError as error:
        raise UserError(f"the config.json of {source} has no {error}") from None
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"the config.json of {source} has a bad value: {error}") from None
    sizes = arch.vocab_size, arch.width, arch.mlp_width, arch.layers, arch.kv_heads, arch.head_dim
    if min(sizes) < 1 or arch.heads % arch.kv_heads or arch.head_dim % 2:
        raise UserError(f"the config.json of {source} has impossible sizes")
    return arch


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 has one dictionary where transformers 4 had separate keys."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {
        "rope_theta": config.get("rope_theta") or 10_000.0,
        "rope_type": rope.get("type", "default"),
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1.0,
        **rope,
    }


def _unsupported(config: dict[str, Any]) -> str | None:
    if config.get("model_type") not in FAMILIES:
        return f"its model_type is {config.get('model_type')!r}, not one of {', '.join(FAMILIES)}"
    rope = _rope(config)
    if rope["rope_type"] not in ("default", "llama3"):
        return f"it uses {rope['rope_type']!r} RoPE scaling"
    if rope["partial_rotary_factor"] != 1:
        return "it rotates only part of each head"
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        return f"its activation is {config['hidden_act']!r}"
    if config.get("use_sliding_window"):
        return "it uses sliding-window attention"
    if config.get("quantization_config"):
        return "its weights are quantised"
    return None


def _fields(config: dict[str, Any]) -> dict[str, Any]:
    family, heads, rope = config["model_type"], config["num_attention_heads"], _rope(config)
    bias = family != "qwen2" and config.get("attention_bias", False)
    head_dim = 128 if family == "qwen3" else config["hidden_size"] // heads
    scaling = None
    if rope["rope_type"] == "llama3":
        scaling = {name: rope[name] for name in RopeScaling.__dataclass_fields__}
    return {
        "vocab_size": config["vocab_size"],
        "width": config["hidden_size"],
        "mlp_width": config["intermediate_size"],
        "layers": config["num_hidden_layers"],
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or head_dim,
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope_theta": rope["rope_theta"],
        "rope_scaling": scaling,
        "tied_embeddings": config.get("tie_word_embeddings", False),
        "qkv_bias": bias or family == "qwen2",
        "output_bias": bias,
        "mlp_bias": family == "llama" and config.get("mlp_bias", False),
        "qk_norm": family == "qwen3",
    }
