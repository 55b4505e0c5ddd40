"""The shape of a Llama-family transformer, and the arithmetic that it runs in."""

import dataclasses
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Precision = Literal["float32", "bfloat16"]
FusedAttention = Literal["triton", "mosaic", "interpreter"]  # Pallas's backends


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Long-context RoPE divides frequencies by `factor`. Llama 3's leaves the fast ones alone."""

    factor: float
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_max_position_embeddings: int | None = None


@dataclasses.dataclass(frozen=True)
class LayerType:
    """How a layer attends."""

    rope_theta: float | None = 10_000.0  # None for no positions, as in some of SmolLM3's layers
    rope_scaling: RopeScaling | None = None
    window: int | None = None  # how many tokens a query sees, itself included

    def rope_frequencies(self, head_dim: int) -> NDArray[np.float32]:
        if self.rope_theta is None:
            return np.zeros(head_dim // 2, np.float32)
        frequencies = self.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim)
        if (scaling := self.rope_scaling) and scaling.original_max_position_embeddings:
            turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
            band = np.array([scaling.low_freq_factor, scaling.high_freq_factor], float)
            frequencies *= np.interp(turns, band, [1 / scaling.factor, 1])
        elif scaling:
            frequencies /= scaling.factor
        return np.asarray(frequencies, np.float32)


@dataclasses.dataclass(frozen=True)
class ComputeConfig:
    """How the model is computed. Apart from rounding, none of it changes a result."""

    dtype: Precision = "float32"  # of the operands of matmuls, and of the KV cache
    tile: int = 128  # the most keys in a chunk; loops over queries and logits take multiples of it
    fused_attention: FusedAttention | None = None  # for passes without a cache
    spare_bytes: int | None = None  # of an accelerator


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float = 1e-6
    layer_types: tuple[LayerType, ...] = (LayerType(),)  # a pattern that repeats
    tied_embeddings: bool = True
    qkv_bias: bool = False  # Qwen2
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # Qwen3 and Gemma
    # The rest of Gemma's differences.
    activation: Literal["silu", "gelu"] = "silu"
    post_norms: bool = False  # on the results of attention and of the MLP
    norm_offset: float = 0.0  # is added to every norm's weight
    embedding_scale: float = 1.0
    query_scale: float = 1.0  # on top of 1 / sqrt(head_dim)
    lora_rank: int = 0
    lora_scale: float = 1.0
    compute: ComputeConfig = ComputeConfig()

    @property
    def is_small(self) -> bool:
        """Below some five million weights, overheads cost more than matmuls."""
        return self.layers * self.width * self.mlp_width * 4 < 5_000_000

    @property
    def spare_bytes(self) -> int:
        """For a KV cache or for activations. On a CPU, a large model leaves a laptop less."""
        is_large = self.layers * self.width * self.mlp_width * 4 > 10**9
        return self.compute.spare_bytes or (6 if is_large else 16) * 10**8

    @property
    def distinct_types(self) -> list[LayerType]:
        return list(dict.fromkeys(self.layer_types))

    @property
    def type_indices(self) -> list[int]:
        """Each layer's place among `distinct_types`."""
        pattern = list(map(self.distinct_types.index, self.layer_types))
        return [pattern[i % len(pattern)] for i in range(self.layers)]

    @property
    def matmul_width(self) -> int:
        """The results of one layer's matmuls and attention, for one token."""
        return 2 * (self.heads + self.kv_heads) * self.head_dim + 2 * (self.mlp_width + self.width)
