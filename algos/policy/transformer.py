"""The one transformer, for the tiny policy and for every pretrained model.

    model = Transformer(arch)
    variables = model.init(key, tokens)
    logits = model.apply(variables, tokens)

A weight of the layers is a stack, whose first axis counts the repeats of the period. It may be a
list instead, whose arrays are used without a copy. So may each array of a cache.
"""

import functools
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.block import BlockCache, Caches, Period
from turnax.algos.policy.compute import SAVED, ComputeConfig
from turnax.algos.policy.inputs import Inputs, one_sequence, plain_sequences
from turnax.algos.policy.layers import Embedding, RMSNorm

Variables = dict[str, Any]

_TRACED_ONCE = nn.jit(Period.__call__)  # however many repeats are unrolled


class Transformer(nn.Module):
    arch: Architecture
    compute: ComputeConfig = ComputeConfig()

    def setup(self) -> None:
        self.embed_tokens = Embedding(self.arch, self.compute)
        self.layers = Period(self.arch, self.compute)
        self.norm = RMSNorm(self.arch)
        if self.arch.tied_embeddings:
            self.lm_head = self.embed_tokens
        else:
            self.lm_head = Embedding(self.arch, self.compute)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Computes the `[B, Q, V]` logits of `[B, Q]` plain sequences."""
        hidden, _ = self.hidden_states(plain_sequences(tokens))
        return self.logits(hidden)

    def hidden_states(
        self, inputs: Inputs, prefix: Caches | None = None, cache: Caches | None = None
    ) -> tuple[jax.Array, Caches]:
        """Computes the `[B, W, D]` final states of the wanted tokens, and the cache after them all.

        `prefix` is the cache of the tokens that every context starts with.
        """
        inputs.check()
        nothing = (BlockCache(),) * len(self.arch.period)
        x = self.embed_tokens(inputs.tokens) * self.arch.embedding_scale
        unrolls = self.compute.unroll and not self.is_initializing()
        walk = self._unroll if unrolls else self._scan
        # Experts report a route for every token, so their last layer cannot skip unwanted ones.
        if unrolls and not self.arch.experts_per_token:
            x, cache = walk(x, inputs, prefix or nothing, cache or nothing)
        else:
            x, cache = walk(x, inputs._replace(wanted=None), prefix or nothing, cache or nothing)
            x = inputs.select(x)
        chex.assert_shape(x, (*inputs.select(inputs.tokens).shape, self.arch.width))
        return self.norm(x) * self.arch.logit_scale, cache

    def encode_prefix(self, tokens: jax.Array) -> Caches | None:
        """Computes the cache of the `[P]` tokens that all rows start with, if there are any."""
        if not len(tokens):
            return None
        _, cache = self.hidden_states(one_sequence(tokens))
        return tuple(BlockCache(own.mixer) for own in cache)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return self.lm_head.logits(hidden)

    def unembedding(self) -> jax.Array:
        """Returns the whole `[V, D]` matrix that turns hidden states into logits."""
        return self.lm_head.whole()

    @nn.nowrap
    def empty_cache(self, slots: int, rows: int | None = None) -> Caches:
        """Returns a cache for this many tokens, in lists, so that each is written in place."""
        size = slots, rows, self.compute

        def of_period() -> Caches:
            parts = ((block.mixer, block.mlp) for block in self.arch.period)
            return tuple(BlockCache(*(part.empty_cache(*size) for part in own)) for own in parts)

        return _as_lists([of_period() for _ in range(self.arch.repeats)])

    @property
    def caches_rows(self) -> bool:
        """Whether each context has a row of the cache. A recurrent state cannot be pooled."""
        return self.compute.caches_rows or self.arch.is_recurrent

    def _scan(
        self, x: jax.Array, inputs: Inputs, prefix: Caches, cache: Caches
    ) -> tuple[jax.Array, Caches]:
        """Compiles the period once. The backward pass computes each repeat again."""
        listed = tuple(name for name, tree in self.layers.variables.items() if _has_lists(tree))

        def step(layers: Period, x: jax.Array, repeat: jax.Array, *caches: Caches) -> Any:
            run = _picking(Period.__call__, listed, repeat) if listed else Period.__call__
            return run(layers, x, inputs, repeat, *caches)

        policy = None
        itemsize = jnp.dtype(self.compute.dtype).itemsize if self.compute.keeps_rounded else 4
        if itemsize * inputs.tokens.size * self.arch.saved_width <= 0.8 * self.compute.spare_bytes:
            policy = jax.checkpoint_policies.save_only_these_names(SAVED)
        scan = nn.scan(
            nn.remat(step, policy=policy, prevent_cse=False),
            variable_broadcast=listed,
            variable_axes={nn.DenyList(listed): 0},
            split_rngs={"params": True},
            check_constancy_invariants=False,
        )
        x, cache = scan(self.layers, x, jnp.arange(self.arch.repeats), prefix, cache)
        return x, cache

    def _unroll(
        self, x: jax.Array, inputs: Inputs, prefix: Caches, cache: Caches
    ) -> tuple[jax.Array, Caches]:
        """Compiles every layer. No weight is copied, and the last layer skips unwanted tokens."""
        caches = []
        for repeat in range(self.arch.repeats):
            is_last = repeat == self.arch.repeats - 1
            own_inputs = inputs if is_last else inputs._replace(wanted=None)
            own_prefix, own_cache = _of_repeat(repeat, (prefix, cache))
            run = _picking(_TRACED_ONCE, True, repeat)
            x, own_cache = run(self.layers, x, own_inputs, repeat, own_prefix, own_cache)
            caches.append(own_cache)
        return x, _as_lists(caches)


def is_list(x: Any) -> bool:
    """Tells whether a node holds one array for each repeat of the period."""
    return isinstance(x, list)


def _picking(run: Any, collections: tuple[str, ...] | bool, repeat: jax.Array | int) -> Any:
    """Makes a method of `Period` see only one repeat's weights, in these collections."""
    return nn.map_variables(run, collections, functools.partial(_of_repeat, repeat))


def _of_repeat(repeat: jax.Array | int, tree: Any) -> Any:
    """Takes one entry of each list or stack. In a scan, one switch chooses among all the lists."""
    if isinstance(repeat, int):
        return jax.tree.map(functools.partial(_entry, repeat), tree, is_leaf=is_list)
    count = len(jax.tree.leaves(tree, is_leaf=is_list)[0])
    return jax.lax.switch(repeat, [functools.partial(_of_repeat, i, tree) for i in range(count)])


def _entry(index: int, x: list[jax.Array] | jax.Array) -> jax.Array:
    if isinstance(x, list):
        return x[index]
    # JAX 0.10 cannot add the gradient of a static slice in place.
    return jnp.asarray(jax.lax.dynamic_index_in_dim(x, index, keepdims=False))


def _has_lists(tree: Any) -> bool:
    return any(map(is_list, jax.tree.leaves(tree, is_leaf=is_list)))


def _as_lists(caches: list[Caches]) -> Caches:
    return tuple(jax.tree.map(lambda *arrays: list(arrays), *caches))
