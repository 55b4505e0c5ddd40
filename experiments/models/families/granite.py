"""Granite: a Llama with four multipliers. It may have experts, and Granite 4 a shared one."""

from turnax.algos.policy.architecture import Architecture, BlockSpec, FeedForwardSpec
from turnax.algos.policy.attention import LayerType
from turnax.algos.policy.experts import DOWN, GATE_UP
from turnax.algos.policy.mlp import MLPSpec
from turnax.experiments.models.families import parts
from turnax.experiments.models.families.family import Family, HFConfig, Unsupported

_DEFAULTS = {
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "logits_scaling": 1.0,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "shared_intermediate_size": 1024,
}
_NAMES = {
    "router": "block_sparse_moe.router.layer",
    GATE_UP: "block_sparse_moe.input_linear",
    DOWN: "block_sparse_moe.output_linear",
    "gate_up_proj": "shared_mlp.input_linear",
    "down_proj": "shared_mlp.output_linear",
}


def _dense(config: HFConfig) -> Architecture:
    return _decoder(config, parts.mlp(config, bias=parts.flag(config, "mlp_bias")))


def _with_experts(
    config: HFConfig, shared: MLPSpec | None = None, has_rope: bool = True
) -> Architecture:
    experts = parts.experts(config, "num_local_experts", "intermediate_size", shared=shared)
    return _decoder(config, experts, has_rope)


def _granite4(config: HFConfig) -> Architecture:
    kinds = set(config.get("layer_types") or config.get("layers_block_type") or ["mamba"])
    if kinds - {"attention", parts.FULL}:
        raise Unsupported("it has Mamba layers, and only a Granite 4 with attention alone is read")
    has_rope = config.get("position_embedding_type") == "rope"
    shared = parts.mlp(config, width_key="shared_intermediate_size", is_fused=True)
    if config["num_local_experts"]:
        return _with_experts(config, shared, has_rope)
    return _decoder(config, shared, has_rope)


def _decoder(config: HFConfig, mlp: FeedForwardSpec, has_rope: bool = True) -> Architecture:
    def layer_type(config: HFConfig, layer: int) -> LayerType:
        rope = parts.rope_parameters(config, parts.FULL) if has_rope else None
        return parts.layer_type(config, parts.FULL, rope)

    query_scale = parts.number(config, "attention_multiplier") * parts.head_dim(config) ** 0.5
    attention = parts.attention(config, layer_type, query_scale=query_scale, **parts.biases(config))
    return parts.decoder(
        config,
        BlockSpec(attention, mlp),
        embedding_scale=parts.number(config, "embedding_multiplier"),
        residual_scale=parts.number(config, "residual_multiplier"),
        logit_scale=1 / parts.number(config, "logits_scaling"),
    )


GRANITE = Family(_dense, _DEFAULTS)
GRANITE_MOE = Family(_with_experts, _DEFAULTS, _NAMES)
GRANITE4 = Family(_granite4, _DEFAULTS, _NAMES)
