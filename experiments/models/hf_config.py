"""Reads a transformers `config.json`, and refuses what the transformer here does not compute."""

from typing import Any

from turnax.algos.policy.architecture import Architecture, RopeScaling
from turnax.experiments.config.validation import checked
from turnax.experiments.core.errors import UserError

_GEMMA = "gemma3_text"
_MISTRALS = "mistral", "ministral"  # transformers runs the first as the second, given layer_types
# Each family, with transformers' defaults for the keys that its configs may leave out.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {"sliding_window": 4096, "max_window_layers": 28},
    "qwen3": {"sliding_window": 4096, "max_window_layers": 28, "head_dim": 128},
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "ministral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "smollm3": {"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True},
    _GEMMA: {
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "hidden_activation": "gelu_pytorch_tanh",
    },
}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu"}
_FULL, _SLIDING = "full_attention", "sliding_attention"
_TRAINED_LENGTH = "original_max_position_embeddings"
_MOST_LAYERS = 4096


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Gemma 3's larger models also read images. This is the config of the text model in them."""
    if config.get("model_type") != "gemma3" or not isinstance(config.get("text_config"), dict):
        return config
    outer = "eos_token_id", "dtype", "torch_dtype", "quantization_config", "tie_word_embeddings"
    own = {"model_type": _GEMMA, "architectures": ["Gemma3ForCausalLM"]}
    shared = {key: config[key] for key in outer if key in config}
    return FAMILIES[_GEMMA] | dict(config["text_config"]) | shared | own


def read_architecture(config: dict[str, Any], source: str) -> Architecture:
    try:
        config = text_config(config)
        if (family := config.get("model_type")) not in FAMILIES:
            raise _Unsupported(f"its model_type is {family!r}, not one of {', '.join(FAMILIES)}")
        fields = _fields(FAMILIES[family] | config)
        arch: Architecture = checked(Architecture, fields, f"{source}: config.json")
    except _Unsupported as reason:
        raise UserError(f"unsupported architecture in {source}: {reason}") from None
    except KeyError as error:
        raise UserError(f"the config.json of {source} has no {error}") from None
    except (TypeError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise UserError(f"the config.json of {source} has a bad value: {error}") from None
    sizes = [arch.vocab_size, arch.width, arch.mlp_width, arch.layers, arch.kv_heads, arch.head_dim]
    sizes += [kind.window for kind in arch.layer_types if kind.window is not None]
    is_uneven = arch.heads % max(arch.kv_heads, 1) or arch.head_dim % 2
    if min(sizes) < 1 or arch.layers > _MOST_LAYERS or is_uneven:
        raise UserError(f"the config.json of {source} has impossible sizes")
    return arch


class _Unsupported(Exception):
    pass


def _fields(config: dict[str, Any]) -> dict[str, Any]:
    family, heads = config["model_type"], config["num_attention_heads"]
    is_gemma, head_dim = family == _GEMMA, config.get("head_dim") or config["hidden_size"] // heads
    activation = config.get("hidden_activation" if is_gemma else "hidden_act", "silu")
    for is_used, reason in [
        (activation not in _ACTIVATIONS, f"its activation is {activation!r}"),
        (config.get("quantization_config"), "its weights are quantised"),
        (config.get("use_bidirectional_attention"), "it sets use_bidirectional_attention"),
        (not config.get("is_causal", True), "its attention is not causal, by is_causal"),
        (config.get("per_layer_config"), "its layers differ, by per_layer_config"),
        (config.get("final_logit_softcapping"), "it caps its logits"),
        (config.get("attn_logit_softcapping"), "it caps its attention scores"),
    ]:
        if is_used:
            raise _Unsupported(reason)
    bias = family not in ("qwen2", *_MISTRALS) and config.get("attention_bias", False)
    layers = range(min(config["num_hidden_layers"], _MOST_LAYERS))
    fields = {
        "vocab_size": config["vocab_size"],
        "width": config["hidden_size"],
        "mlp_width": config["intermediate_size"],
        "layers": config["num_hidden_layers"],
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads") or heads,
        "head_dim": head_dim,
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "layer_types": [_layer_type(config, i) for i in layers],
        "tied_embeddings": config.get("tie_word_embeddings", False),
        "qkv_bias": bias or family == "qwen2",
        "output_bias": bias,
        "mlp_bias": family in ("llama", "smollm3") and config.get("mlp_bias", False),
        "qk_norm": family in ("qwen3", _GEMMA),
        "activation": _ACTIVATIONS[activation],
    }
    if is_gemma:
        fields |= {"post_norms": True, "norm_offset": 1.0}
        fields["embedding_scale"] = config["hidden_size"] ** 0.5
        fields["query_scale"] = (head_dim / config["query_pre_attn_scalar"]) ** 0.5
    return fields


def _layer_type(config: dict[str, Any], i: int) -> dict[str, Any]:
    family, listed, has_rope = config["model_type"], config.get("layer_types"), True
    is_on = config.get("use_sliding_window")
    if family == "smollm3":
        pattern = config.get("no_rope_layers")
        has_rope = pattern[i] if pattern else (i + 1) % config.get("no_rope_layer_interval", 4)
        slides = is_on and not has_rope
    elif family == _GEMMA:
        slides = (i + 1) % config.get("sliding_window_pattern", 6)
    elif family.startswith("qwen"):
        slides, listed = is_on and i >= config["max_window_layers"], is_on and listed
    elif family in _MISTRALS:
        slides = True
    elif is_on:
        raise _Unsupported("it asks for sliding-window attention, which Llama does not have")
    else:
        slides, listed = False, None
    kind = listed[i] if listed else _SLIDING if slides else _FULL
    if kind not in (_FULL, _SLIDING):
        raise _Unsupported(f"it has a layer of the type {kind!r}")
    window = config.get("sliding_window") if kind == _SLIDING else None
    return {"window": window} | (_rope(config, kind) if has_rope else {"rope_theta": None})


def _rope(config: dict[str, Any], kind: str) -> dict[str, Any]:
    is_gemma = config["model_type"] == _GEMMA
    rope = _gemma_rope_parameters(config, kind) if is_gemma else _rope_parameters(config, kind)
    name = rope.get("rope_type", rope.get("type", "default"))
    keys = {"default": [], "linear": ["factor"], "llama3": [*RopeScaling.__dataclass_fields__]}
    if name not in keys:
        raise _Unsupported(f"it uses {name!r} RoPE scaling")
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor") or 1) != 1:
        raise _Unsupported("it rotates only part of each head")
    return {
        "rope_theta": rope["rope_theta"] or 10_000.0,
        "rope_scaling": {key: rope[key] for key in keys[name]} or None,
    }


def _rope_parameters(config: dict[str, Any], kind: str) -> dict[str, Any]:
    """Joins the separate keys of transformers 4 and the dictionary of 5, as transformers does."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if {_FULL, _SLIDING} & given.keys():
        given = given.get(kind) or {}
    rope: dict[str, Any] = {"rope_theta": config.get("rope_theta")} | given
    if _TRAINED_LENGTH in config:
        rope[_TRAINED_LENGTH] = config[_TRAINED_LENGTH]
    return rope


def _gemma_rope_parameters(config: dict[str, Any], kind: str) -> dict[str, Any]:
    """Gemma has a dictionary for each type of layer, and `rope_scaling` amends the full layers'."""
    given = (config.get("rope_parameters") or {}).get(kind) or {"rope_type": "default"}
    if kind == _SLIDING:
        return {"rope_theta": config.get("rope_local_base_freq"), **given}
    return {"rope_theta": config["rope_theta"], **given, **(config.get("rope_scaling") or {})}
