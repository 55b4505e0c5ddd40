"""A mixture of experts (arXiv 1701.06538), in which no token is dropped.

A router sends each token to its k best experts, each of which is a gated MLP. The part's cache
holds those choices, so that an update can repeat the sampler's (arXiv 2510.11370).
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from turnax.algos.policy import sharding
from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.block import Caches
from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.details import BLANK, ROUTES
from turnax.algos.policy.grouped_matmul import Tiles, grouped_matmul
from turnax.algos.policy.inputs import Inputs
from turnax.algos.policy.layers import Weight, saved
from turnax.algos.policy.matmul import matmul
from turnax.algos.policy.mlp import ACTIVATIONS, MLP, Activation, MLPSpec
from turnax.algos.sizes import power_of_two

GATE_UP, DOWN = "experts_gate_up", "experts_down"  # the modules that hold the experts' matrices

_SMALLEST_TILE, _LARGEST_LOOPED_TILE = 8, 64  # tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    experts: int
    experts_per_token: int
    width: int  # of one expert
    activation: Activation = "silu"
    normalises: bool = True  # whether the chosen experts' weights are made to sum to 1
    shared: MLPSpec | None = None  # an expert that every token has too
    gates_shared: bool = False  # whether that one has a weight, from a sigmoid

    def build(self, arch: Architecture, compute: ComputeConfig) -> "Experts":
        return Experts(self, arch, compute, parent=None)

    def empty_cache(self, slots: int, rows: int | None, compute: ComputeConfig) -> jax.Array:
        by_slot = (slots,) if rows is None else (slots // rows, rows)
        return jnp.full((*by_slot, self.experts_per_token), BLANK[ROUTES])

    def matmul_weights(self, width: int) -> int:
        shared = self.shared.matmul_weights(width) if self.shared else 0
        return width * (self.experts + 3 * self.width * self.experts_per_token) + shared

    def saved_width(self, width: int) -> int:
        shared = self.shared.saved_width(width) if self.shared else 0
        with_padding = 2 * self.experts_per_token
        return with_padding * (2 * self.width + width) + shared


class _Routing(NamedTuple):
    experts: jax.Array  # [N, k]
    weights: jax.Array  # [N, k]


class Experts(nn.Module):
    spec: ExpertsSpec
    arch: Architecture
    compute: ComputeConfig

    @nn.compact
    def __call__(
        self, x: jax.Array, inputs: Inputs, layer: jax.Array, cache: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Also returns the cache with the router's choices. Without one, token i is slot i."""
        spec, tokens = self.spec, x.reshape(-1, self.arch.width)
        logits = self._project("router", tokens, spec.experts)
        _, best = jax.lax.top_k(logits, spec.experts_per_token)
        used = best
        if inputs.routes is not None:
            given = jnp.take(inputs.routes, layer, axis=2).reshape(best.shape)
            used = jnp.where(given >= 0, given, best)
        if spec.normalises:
            weights = jax.nn.softmax(jnp.take_along_axis(logits, used, -1))
        else:
            weights = jnp.take_along_axis(jax.nn.softmax(logits), used, -1)

        out = self._mix(tokens, _Routing(used, weights)).reshape(x.shape)
        if spec.shared:
            mlp = MLP(spec.shared, self.arch, self.compute)
            nn.share_scope(self, mlp)
            shared, _ = mlp(x, inputs, layer, None)
            if spec.gates_shared:
                shared *= jax.nn.sigmoid(self._project("shared_gate", x, 1))
            out += shared
        return out, _with_routes(cache, inputs, best.astype(BLANK[ROUTES].dtype))

    def _project(self, name: str, x: jax.Array, features: int) -> jax.Array:
        weight = Weight((features, self.arch.width), name=name)()
        return sharding.project(x, weight, features, self.compute)

    def _mix(self, x: jax.Array, routing: _Routing) -> jax.Array:
        """Computes the weighted sum of each token's experts."""
        spec, compute = self.spec, self.compute
        shapes = {
            GATE_UP: (spec.experts, 2 * spec.width, self.arch.width),
            DOWN: (spec.experts, self.arch.width, spec.width),
        }
        stacks = {name: Weight(shape, name=name)() for name, shape in shapes.items()}
        if compute.is_decoding and len(stacks[DOWN]) < spec.experts:
            return self._across_devices(x, routing, stacks)
        whole = {
            name: sharding.gather(stacks[name], shapes[name], compute.dtype) for name in shapes
        }
        if compute.is_decoding and compute.batches_experts:
            return self._through_all(x, _for_all_experts(routing, spec.experts), whole)
        return self._by_tiles(x, routing, whole)

    def _by_tiles(self, x: jax.Array, routing: _Routing, stacks: dict[str, jax.Array]) -> jax.Array:
        """Sorts the tokens by expert, and pads each expert's to whole tiles."""
        compute, count = self.compute, self.spec.experts
        size = power_of_two(max(routing.experts.size // count, 1))
        if not compute.batches_experts:
            size = min(size // 2, _LARGEST_LOOPED_TILE)
        tiles, token_at, place = _tile_layout(routing.experts, count, max(size, _SMALLEST_TILE))

        both = saved(grouped_matmul(x[token_at], stacks[GATE_UP], tiles, compute), compute)
        out = saved(grouped_matmul(self._gated(both), stacks[DOWN], tiles, compute), compute)
        return (out.reshape(-1, x.shape[1])[place] * routing.weights[..., None]).sum(1)

    def _through_all(
        self, x: jax.Array, weights: jax.Array, stacks: dict[str, jax.Array]
    ) -> jax.Array:
        """Takes every token through every expert, and weights the results by `[N, experts]`.

        With as few tokens as the sampler has, an accelerator spends its time on reading the
        matrices, nearly all of which some token needs. This reads each once, where it lies.
        """
        both = saved(matmul("ni,eoi->neo", x, stacks[GATE_UP], self.compute.dtype), self.compute)
        hidden = self._gated(both).swapaxes(0, 1)
        out = saved(matmul("eni,eoi->eno", hidden, stacks[DOWN], self.compute.dtype), self.compute)
        return (out * weights.T[..., None]).sum(0)

    def _across_devices(
        self, x: jax.Array, routing: _Routing, stacks: dict[str, jax.Array]
    ) -> jax.Array:
        """Each device has some of the experts, and takes all the devices' tokens through those."""
        own = jnp.hstack([x, _for_all_experts(routing, self.spec.experts)])
        everyones = jax.lax.all_gather(own, sharding.AXIS, tiled=True)
        tokens, weights = jnp.split(everyones, [x.shape[1]], axis=1)
        here = len(stacks[DOWN])
        first = here * jax.lax.axis_index(sharding.AXIS)
        out = self._through_all(
            tokens, jax.lax.dynamic_slice_in_dim(weights, first, here, 1), stacks
        )
        return jnp.asarray(jax.lax.psum_scatter(out, sharding.AXIS, tiled=True))

    @nn.nowrap
    def _gated(self, both: jax.Array) -> jax.Array:
        gate, up = jnp.split(both, 2, axis=-1)
        return ACTIVATIONS[self.spec.activation](gate) * up


def routes_at(cache: Caches, slots: jax.Array) -> jax.Array:
    """Reads the `[slots, layers, k]` experts that were chosen, with −1 in layers that have none."""

    def read(of_layer: jax.Array) -> jax.Array:
        return of_layer.reshape(-1, of_layer.shape[-1])[slots]

    found = {i: jnp.stack([*map(read, x.mlp)], 1) for i, x in enumerate(cache) if x.mlp is not None}
    blank = jnp.full_like(next(iter(found.values())), BLANK[ROUTES])
    by_block = jnp.stack([found.get(i, blank) for i in range(len(cache))], axis=2)
    return by_block.reshape(len(slots), -1, blank.shape[-1])


def is_of_experts(path: Sequence[Any]) -> bool:
    """Tells whether the weight at this path of a pytree is a stack of the experts' matrices."""
    return any(getattr(part, "key", None) in (GATE_UP, DOWN) for part in path)


def _with_routes(cache: jax.Array | None, inputs: Inputs, routes: jax.Array) -> jax.Array:
    if cache is None:
        return routes
    assert inputs.write is not None
    by_slot = cache.reshape(-1, routes.shape[1])
    return by_slot.at[inputs.write.ravel()].set(routes).reshape(cache.shape)


def _for_all_experts(routing: _Routing, count: int) -> jax.Array:
    """Returns `[N, count]` weights, which are 0 for the experts that were not chosen."""
    return (jax.nn.one_hot(routing.experts, count) * routing.weights[..., None]).sum(1)


def _tile_layout(experts: jax.Array, count: int, size: int) -> tuple[Tiles, jax.Array, jax.Array]:
    """Lays `[N, k]` choices among `count` experts out in enough tiles for any choices.

    Also returns the token at each `[tiles, size]` place, and the `[N, k]` place of each choice.
    """
    most = experts.size // size + min(count, experts.size)
    so_far = jax.nn.one_hot(experts, count, dtype=jnp.int32).sum(1).cumsum(0)
    needed = -(-so_far[-1] // size)
    ends = needed.cumsum()
    place = size * (ends - needed)[experts] + jnp.take_along_axis(so_far, experts, 1) - 1
    token_at = jnp.zeros(most * size, jnp.int32).at[place].set(jnp.arange(len(experts))[:, None])
    owner = jnp.minimum((ends <= jnp.arange(most)[:, None]).sum(-1), count - 1)
    return Tiles(owner, ends[-1]), token_at.reshape(most, size), place
