"""Reads the keys that most families spell alike. Each function takes a family's own choices too."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from turnax.algos.policy.architecture import Architecture, BlockSpec
from turnax.algos.policy.attention import AttentionSpec, LayerType
from turnax.algos.policy.experts import ExpertsSpec
from turnax.algos.policy.mlp import Activation, MLPSpec
from turnax.algos.policy.rope import RopeScaling, Yarn
from turnax.experiments.config.validation import checked
from turnax.experiments.models.families.family import HFConfig, Unsupported

FULL, SLIDING = "full_attention", "sliding_attention"

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu"}
_TRAINED_LENGTH = "original_max_position_embeddings"
_SET_BY_TRAINING = {"rope_theta", "partial_rotary_factor"}
_SCALING_KEYS = {
    "default": [],
    "linear": ["factor"],
    "llama3": [field.name for field in dataclasses.fields(RopeScaling)],
}
_MOST_LAYERS, _MOST_EXPERTS = 4096, 2**15


class ImpossibleSizes(Exception):
    """No model could have the sizes that a config gives."""


def decoder(config: HFConfig, *blocks: BlockSpec, **choices: Any) -> Architecture:
    """`blocks` has that of each layer, or one for them all."""
    return Architecture(
        vocab_size=size(config, "vocab_size"),
        width=size(config, "hidden_size"),
        layers=num_layers(config),
        period=_shortest_period(blocks),
        tied_embeddings=flag(config, "tie_word_embeddings"),
        norm_eps=checked(float, config.get("rms_norm_eps", 1e-6), "rms_norm_eps"),
        family=config["model_type"],
        **choices,
    )


def _shortest_period(blocks: tuple[BlockSpec, ...]) -> tuple[BlockSpec, ...]:
    starts = (blocks[:count] for count in range(1, len(blocks) + 1))
    return next(start for start in starts if start * (len(blocks) // len(start)) == blocks)


def attention(
    config: HFConfig, layer_type: Callable[[HFConfig, int], LayerType], **choices: Any
) -> AttentionSpec:
    """`layer_type` is given the config and the number of each layer."""
    heads = size(config, "num_attention_heads")
    kv_heads = size(config, "num_key_value_heads", default=heads)
    if heads % kv_heads or head_dim(config) % 2:
        raise ImpossibleSizes(f"{heads} heads of {head_dim(config)}, and {kv_heads} for keys")
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim(config),
        layer_types=tuple(layer_type(config, layer) for layer in range(num_layers(config))),
        **choices,
    )


def biases(config: HFConfig) -> dict[str, bool]:
    """Returns attention's choices in a family that obeys `attention_bias`."""
    return dict.fromkeys(["qkv_bias", "output_bias"], flag(config, "attention_bias"))


def mlp(
    config: HFConfig,
    activation_key: str = "hidden_act",
    width_key: str = "intermediate_size",
    **choices: Any,
) -> MLPSpec:
    return MLPSpec(size(config, width_key), activation(config, activation_key), **choices)


def experts(config: HFConfig, count_key: str, width_key: str, **choices: Any) -> ExpertsSpec:
    count, per_token = size(config, count_key), size(config, "num_experts_per_tok")
    if not per_token <= count <= _MOST_EXPERTS:
        raise ImpossibleSizes(f"{count} experts, and {per_token} for each token")
    return ExpertsSpec(
        experts=count,
        experts_per_token=per_token,
        width=size(config, width_key),
        activation=activation(config),
        **choices,
    )


def activation(config: HFConfig, key: str = "hidden_act") -> Activation:
    name = config.get(key, "silu")
    if name not in _ACTIVATIONS:
        raise Unsupported(f"its activation is {name!r}")
    return _ACTIVATIONS[name]


def kind_of_layer(config: HFConfig, layer: int, slides: bool) -> str:
    """Returns the layer's entry in `layer_types`. Without that key, `slides` decides."""
    if not config.get("layer_types"):
        return SLIDING if slides else FULL
    kind: str = config["layer_types"][layer]
    if kind not in (FULL, SLIDING):
        raise Unsupported(f"it has a layer of the type {kind!r}")
    return kind


def layer_type(config: HFConfig, kind: str, rope: HFConfig | None) -> LayerType:
    """Describes a `FULL` or a `SLIDING` layer with these RoPE parameters, or without positions."""
    window = None
    if kind == SLIDING and config.get("sliding_window") is not None:
        window = size(config, "sliding_window")
    if rope is None:
        return LayerType(rope_theta=None, window=window)

    if rotary_share(config, rope) != 1:
        raise Unsupported("it rotates only part of each head")
    theta = checked(float, rope["rope_theta"] or 10_000.0, "rope_theta")
    return LayerType(theta, _scaling(config, rope), window)


def rotary_share(config: HFConfig, rope: HFConfig) -> float:
    share = rope.get("partial_rotary_factor", config.get("partial_rotary_factor") or 1)
    return float(checked(float, share, "partial_rotary_factor"))


def _scaling(config: HFConfig, rope: HFConfig) -> RopeScaling | Yarn | None:
    name = rope.get("rope_type", rope.get("type", "default"))
    if name == "yarn":
        return _yarn(config, rope)
    if name not in _SCALING_KEYS:
        raise Unsupported(f"it uses {name!r} RoPE scaling")
    given = {key: rope[key] for key in _SCALING_KEYS[name]}
    return checked(RopeScaling, given, "rope_scaling") if given else None


def _yarn(config: HFConfig, rope: HFConfig) -> Yarn:
    replaced = (config.get("rope_parameters") or {}) if config.get("rope_scaling") else {}
    if any(rope.get(key) != replaced[key] for key in replaced.keys() & _SET_BY_TRAINING):
        raise Unsupported("its rope_scaling hides its rope_parameters. Put YaRN's keys in those")
    trained = rope.get(_TRAINED_LENGTH) or config["max_position_embeddings"]
    factor = rope["factor"] or config["max_position_embeddings"] / trained

    def length(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    weights = rope.get("mscale"), rope.get("mscale_all_dim")
    given = {
        "factor": factor,
        _TRAINED_LENGTH: trained,
        "attention_factor": length(rope["mscale"]) / length(rope["mscale_all_dim"])
        if all(weights)
        else length(1),
        "truncate": rope.get("truncate", True),
    }
    given |= {
        key: rope[key] for key in ("attention_factor", "beta_fast", "beta_slow") if rope.get(key)
    }
    yarn: Yarn = checked(Yarn, given, "rope_scaling")
    if min(yarn.factor, yarn.original_max_position_embeddings, yarn.beta_fast, yarn.beta_slow) <= 0:
        raise ImpossibleSizes("YaRN's numbers must be above 0")
    return yarn


def rope_parameters(config: HFConfig, kind: str) -> HFConfig:
    """Joins the separate keys of transformers 4 and the dictionary of 5, as transformers does."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if {FULL, SLIDING} & given.keys():
        given = given.get(kind) or {}
    rope: HFConfig = {"rope_theta": config.get("rope_theta")} | given
    if _TRAINED_LENGTH in config:
        rope[_TRAINED_LENGTH] = config[_TRAINED_LENGTH]
    return rope


def head_dim(config: HFConfig) -> int:
    share = size(config, "hidden_size") // size(config, "num_attention_heads")
    return size(config, "head_dim", default=share)


def num_layers(config: HFConfig) -> int:
    layers = size(config, "num_hidden_layers")
    if layers > _MOST_LAYERS:
        raise ImpossibleSizes(f"num_hidden_layers is {layers}")
    return layers


def size(config: HFConfig, key: str, default: int | None = None) -> int:
    given = config[key] if default is None else config.get(key) or default
    value: int = checked(int, given, key)
    if value < 1:
        raise ImpossibleSizes(f"{key} is {value}")
    return value


def number(config: HFConfig, key: str) -> float:
    return float(checked(float, config[key], key))


def flag(config: HFConfig, key: str) -> bool:
    return bool(checked(bool, config.get(key, False), key))
