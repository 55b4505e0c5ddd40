"""Qwen3.5's text model, dense or with experts: mostly Gated DeltaNet, and some gated attention."""

import functools

from turnax.algos.policy.architecture import Architecture, BlockSpec, FeedForwardSpec
from turnax.algos.policy.attention import AttentionSpec, LayerType
from turnax.algos.policy.delta_net import DeltaNetSpec
from turnax.experiments.core.errors import UserError
from turnax.experiments.models.families import parts, qwen3_moe
from turnax.experiments.models.families.family import Family, HFConfig, Multimodal, Unsupported

_LINEAR = "linear_attention"
_DEFAULTS = {
    "vocab_size": 248_320,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MOE_DEFAULTS = _DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_OF_DELTA_NET = "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "conv1d"
_NAMES = {name: f"linear_attn.{name}" for name in _OF_DELTA_NET}
_NAMES |= {"decay": "linear_attn", "memory_norm": "linear_attn.norm"}
_MOE_NAMES = _NAMES | qwen3_moe.NAMES | {"shared_gate": "mlp.shared_expert_gate"}
_MOE_NAMES |= {name: f"mlp.shared_expert.{name}" for name in ("gate_proj", "up_proj", "down_proj")}


def _dense(config: HFConfig) -> Architecture:
    return _decoder(config, parts.mlp(config))


def _with_experts(config: HFConfig) -> Architecture:
    shared = parts.mlp(config, width_key="shared_expert_intermediate_size")
    keys = "num_experts", "moe_intermediate_size"
    return _decoder(config, parts.experts(config, *keys, shared=shared, gates_shared=True))


def _decoder(config: HFConfig, mlp: FeedForwardSpec) -> Architecture:
    attention, delta_net = _attention(config), _delta_net(config)

    def block(layer: int) -> BlockSpec:
        is_full = (layer + 1) % parts.size(config, "full_attention_interval") == 0
        kind = parts.FULL if is_full else _LINEAR
        kind = config["layer_types"][layer] if config.get("layer_types") else kind
        if kind not in (parts.FULL, _LINEAR):
            raise Unsupported(f"it has a layer of the type {kind!r}")
        return BlockSpec(attention if kind == parts.FULL else delta_net, mlp)

    return parts.decoder(config, *map(block, range(parts.num_layers(config))), norm_offset=1.0)


def _attention(config: HFConfig) -> AttentionSpec:
    """Text has the same position on each of its RoPE's three axes, which is then a plain RoPE."""
    rope = parts.rope_parameters(config, parts.FULL)
    rotary_dim = int(parts.head_dim(config) * parts.rotary_share(config, rope))
    if rotary_dim % 2 or not 0 < rotary_dim <= parts.head_dim(config):
        raise parts.ImpossibleSizes(f"RoPE turns {rotary_dim} of a head's {parts.head_dim(config)}")

    def layer_type(config: HFConfig, layer: int) -> LayerType:
        return parts.layer_type(config, parts.FULL, rope | {"partial_rotary_factor": 1})

    own = {"qk_norm": True, "output_gate": True, "rotary_dim": rotary_dim}
    return parts.attention(config, layer_type, **own, **parts.biases(config))


def _delta_net(config: HFConfig) -> DeltaNetSpec:
    spec = DeltaNetSpec(
        key_heads=parts.size(config, "linear_num_key_heads"),
        value_heads=parts.size(config, "linear_num_value_heads"),
        key_dim=parts.size(config, "linear_key_head_dim"),
        value_dim=parts.size(config, "linear_value_head_dim"),
        kernel=parts.size(config, "linear_conv_kernel_dim"),
    )
    if parts.activation(config) != "silu":
        raise Unsupported(f"its activation is {config['hidden_act']!r}")
    if spec.value_heads % spec.key_heads:
        raise parts.ImpossibleSizes(
            f"{spec.value_heads} value heads, and {spec.key_heads} for keys"
        )
    return spec


def _text_config(architecture: str, config: HFConfig) -> HFConfig:
    inner = config["text_config"]
    if config.get("rope_scaling") or config.get("rope_parameters"):
        raise UserError("in a config.json with a text_config, RoPE's settings must be inside that")
    outer = {key: config[key] for key in ("dtype", "quantization_config") if key in config}
    is_tied = bool(config.get("tie_word_embeddings") or inner.get("tie_word_embeddings"))
    own = {"model_type": f"{config['model_type']}_text", "architectures": [architecture]}
    return {**inner, **outer, **own, "tie_word_embeddings": is_tied}


def _multimodal(model_type: str, architecture: str) -> Multimodal:
    return Multimodal(
        model_type=model_type,
        text_config=functools.partial(_text_config, architecture),
        text_prefix="language_model.",
        other_prefixes=("visual.", "mtp."),  # the second drafts tokens
        loads_whole=False,
    )


QWEN3_5 = Family(_dense, _DEFAULTS, _NAMES, multimodal=_multimodal("qwen3_5", "Qwen3_5ForCausalLM"))
QWEN3_5_MOE = Family(
    _with_experts,
    _MOE_DEFAULTS,
    _MOE_NAMES,
    multimodal=_multimodal("qwen3_5_moe", "Qwen3_5MoeForCausalLM"),
)
