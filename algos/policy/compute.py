"""How a model is computed. Apart from rounding, none of this changes a result."""

import dataclasses
from typing import Literal

Precision = Literal["float32", "bfloat16"]
TreeKernel = Literal["cudnn", "splash", "xla"]

SAVED = "saved"  # the name under which results are kept for the backward pass
MASK_VALUE = -1e30  # finite, so that a query which sees nothing gives numbers and not NaN


@dataclasses.dataclass(frozen=True)
class ComputeConfig:
    dtype: Precision = "float32"  # of the operands of matmuls, and of the KV cache
    tile: int = 128  # the most keys in a chunk; loops over queries and logits take multiples of it
    tree_attention: TreeKernel | None = None  # for a tree of tokens, in place of the pool's loops
    unroll: bool = False  # whether every layer is compiled, in place of a scan over one period
    is_decoding: bool = False  # whether passes have so few tokens that no weight should be moved
    caches_rows: bool = False  # whether each context has a row of the cache, or they share a pool
    keeps_rounded: bool = False  # whether copies of weights, and projections, are kept in `dtype`
    batches_experts: bool = False  # whether one matmul serves all the experts, or a loop does
    gathers_once: bool = False  # whether the sampler gets sharded weights whole on each device
    spare_bytes: int = 16 * 10**8  # for activations
    cache_bytes: int = 16 * 10**8  # for the KV cache
    has_own_memory: bool = False  # whether those are each device's own, as on an accelerator
