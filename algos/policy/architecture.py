"""The shape of a Llama-family transformer, and the arithmetic that it runs in."""

import dataclasses
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Precision = Literal["float32", "bfloat16"]
FusedAttention = Literal["cudnn", "splash"]


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Llama 3's long-context RoPE: slow frequencies are divided by `factor`, fast ones are not."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True)
class ComputeConfig:
    """How the model is computed. Apart from rounding, none of it changes a result."""

    dtype: Precision = "float32"  # of the operands of matmuls, and of the KV cache
    tile: int = 128  # the most keys in a chunk; loops over queries and logits take multiples of it
    fused_attention: FusedAttention | None = None  # for passes without a cache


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
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    tied_embeddings: bool = True
    qkv_bias: bool = False  # Qwen2
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # Qwen3
    lora_rank: int = 0
    lora_scale: float = 1.0
    compute: ComputeConfig = ComputeConfig()

    @property
    def is_small(self) -> bool:
        """Below some five million weights, overheads cost more than matmuls."""
        return self.layers * self.width * self.mlp_width * 4 < 5_000_000

    def rope_frequencies(self) -> NDArray[np.float32]:
        frequencies = self.rope_theta ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        if scaling := self.rope_scaling:
            turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
            band = [scaling.low_freq_factor, scaling.high_freq_factor]
            frequencies *= np.interp(turns, band, [1 / scaling.factor, 1])
        return np.asarray(frequencies, np.float32)
