"""Small configs of the families that have experts or a recurrence."""

from support.parity import SIZES

_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0}
_GRANITE |= {"attention_multiplier": 0.2}
_GRANITE4 = _GRANITE | {"model_type": "granitemoehybrid", "layer_types": ["attention"] * 3}
_GRANITE4 |= {"shared_intermediate_size": 40, "mamba_n_heads": 4}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
_QWEN3_5 = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
_QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16}
_QWEN3_5 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
_OWN = {
    "granite": _GRANITE | {"model_type": "granite", "mlp_bias": True},
    "granite4": _GRANITE4 | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "granite4_moe": _GRANITE4 | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granite_moe": _GRANITE | {"model_type": "granitemoe", "tie_word_embeddings": True},
    "qwen3_moe": _EXPERTS | {"model_type": "qwen3_moe", "mlp_only_layers": [1]},
    "qwen3_5": _QWEN3_5 | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": _QWEN3_5 | _EXPERTS | {"model_type": "qwen3_5_moe_text"},
}
_OWN["qwen3_5_moe"] |= {"shared_expert_intermediate_size": 20}
FAMILIES = {name: SIZES | own for name, own in _OWN.items()}
