"""What a model is: its sizes, and which parts its layers are made of."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import flax.linen as nn

from turnax.algos.policy.compute import ComputeConfig

_SMALL = 5_000_000  # weights, below which overheads cost more than matmuls


class PartSpec(Protocol):
    """The sizes and options of an MLP or a mixer. It must be hashable."""

    def build(self, arch: "Architecture", compute: ComputeConfig) -> nn.Module:
        """Returns the module, without a parent. It alone knows what its cache holds."""

    def empty_cache(self, slots: int, rows: int | None, compute: ComputeConfig) -> Any:
        """Returns one layer's cache for this many tokens, as any pytree of arrays.

        With `rows`, so many contexts each own an equal part, and axis 1 of each array counts them.
        """

    def matmul_weights(self, width: int) -> int:
        """Counts the weights that one token is multiplied by."""

    def saved_width(self, width: int) -> int:
        """Counts the numbers that the backward pass would like kept for one token."""


class MixerSpec(PartSpec, Protocol):
    """Through this part a token reads its context. It is called as `Attention` is."""

    @property
    def is_recurrent(self) -> bool:
        """Whether its cache is one state for a whole context, which cannot be cut back."""


class FeedForwardSpec(PartSpec, Protocol):
    """This part sees each token alone. It is called as `MLP` is."""

    @property
    def experts_per_token(self) -> int:
        """It is 0 if there are no experts."""


@dataclasses.dataclass(frozen=True)
class BlockSpec:
    mixer: MixerSpec
    mlp: FeedForwardSpec
    post_norms: bool = False  # on the results of the mixer and of the MLP, as in Gemma


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    vocab_size: int
    width: int
    layers: int
    period: tuple[BlockSpec, ...]  # the layers repeat these blocks in turn
    tied_embeddings: bool = True
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what each mixer and each MLP adds to the state
    logit_scale: float = 1.0
    norm_eps: float = 1e-6
    norm_offset: float = 0.0  # is added to every norm's weight
    lora_rank: int = 0
    lora_scale: float = 1.0
    family: str = "llama"  # which says what the weights are called in a model's files

    def __post_init__(self) -> None:
        if self.layers % len(self.period):
            raise ValueError(f"{self.layers} layers are not whole periods of {len(self.period)}")

    @property
    def repeats(self) -> int:
        """How many times the layers go through the period."""
        return self.layers // len(self.period)

    @property
    def matmul_weights(self) -> int:
        """The weights of all the layers that one token is multiplied by."""
        return self.repeats * sum(part.matmul_weights(self.width) for part in self._parts)

    @property
    def saved_width(self) -> int:
        """The results of all the layers' matmuls and mixers, for one token."""
        return self.repeats * sum(part.saved_width(self.width) for part in self._parts)

    @property
    def is_small(self) -> bool:
        return self.matmul_weights < _SMALL

    @property
    def is_recurrent(self) -> bool:
        return any(block.mixer.is_recurrent for block in self.period)

    @property
    def experts_per_token(self) -> int:
        return max(block.mlp.experts_per_token for block in self.period)

    @property
    def _parts(self) -> Sequence[PartSpec]:
        return [part for block in self.period for part in (block.mixer, block.mlp)]
