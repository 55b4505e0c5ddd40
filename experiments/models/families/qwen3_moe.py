"""Qwen3 with experts, which may have dense layers among them."""

from turnax.algos.policy.architecture import Architecture, BlockSpec
from turnax.algos.policy.attention import LayerType
from turnax.algos.policy.experts import DOWN, GATE_UP
from turnax.experiments.models.families import parts
from turnax.experiments.models.families.family import Family, HFConfig

_DEFAULTS = {
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
NAMES = {
    "router": "mlp.gate",
    f"{GATE_UP}.weight": "mlp.experts.gate_up_proj",
    f"{DOWN}.weight": "mlp.experts.down_proj",
}


def _architecture(config: HFConfig) -> Architecture:
    attention = parts.attention(config, _layer_type, qk_norm=True, **parts.biases(config))
    count_key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    normalises = parts.flag(config, "norm_topk_prob")

    def block(layer: int) -> BlockSpec:
        is_due = (layer + 1) % parts.size(config, "decoder_sparse_step") == 0
        if not is_due or not config[count_key] or layer in (config.get("mlp_only_layers") or ()):
            return BlockSpec(attention, parts.mlp(config))
        experts = parts.experts(config, count_key, "moe_intermediate_size", normalises=normalises)
        return BlockSpec(attention, experts)

    return parts.decoder(config, *map(block, range(parts.num_layers(config))))


def _layer_type(config: HFConfig, layer: int) -> LayerType:
    kind = parts.SLIDING if config.get("use_sliding_window") else parts.FULL
    return parts.layer_type(config, kind, parts.rope_parameters(config, kind))


QWEN3_MOE = Family(_architecture, _DEFAULTS, NAMES, splits_experts=True)
