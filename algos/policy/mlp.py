"""The dense, gated MLP (arXiv 2002.05202)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.inputs import Inputs
from turnax.algos.policy.layers import Linear

Activation = Literal["silu", "gelu"]
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {"silu": nn.silu, "gelu": nn.gelu}


@dataclasses.dataclass(frozen=True)
class MLPSpec:
    width: int
    activation: Activation = "silu"
    bias: bool = False
    is_fused: bool = False  # whether one matrix has the gate's rows, and then the others

    experts_per_token: ClassVar[int] = 0

    def build(self, arch: Architecture, compute: ComputeConfig) -> "MLP":
        return MLP(self, arch, compute, parent=None)

    def empty_cache(self, slots: int, rows: int | None, compute: ComputeConfig) -> None:
        return None

    def matmul_weights(self, width: int) -> int:
        return 3 * width * self.width

    def saved_width(self, width: int) -> int:
        return 2 * self.width + width


class MLP(nn.Module):
    spec: MLPSpec
    arch: Architecture
    compute: ComputeConfig

    @nn.compact
    def __call__(
        self, x: jax.Array, inputs: Inputs, layer: jax.Array, cache: None
    ) -> tuple[jax.Array, None]:
        linear = functools.partial(Linear, self.arch, self.compute, bias=self.spec.bias)
        if self.spec.is_fused:
            gate, up = jnp.split(linear(2 * self.spec.width, name="gate_up_proj")(x), 2, axis=-1)
        else:
            gate = linear(self.spec.width, name="gate_proj")(x)
            up = linear(self.spec.width, name="up_proj")(x)
        activation = ACTIVATIONS[self.spec.activation]
        return linear(self.arch.width, name="down_proj")(activation(gate) * up), None
