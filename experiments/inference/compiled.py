"""Prefill and decode in pure JAX, for a compiled rollout to run inside its own loop.

They take the engine's two steps, `decoding.extend` and `decoding.next_token`. Shapes are fixed, so
each row has cache slots of its own, and rows that have stopped are masked.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from turnax.algos.packing.equal_rows import first_equal_row
from turnax.algos.policy import decoding
from turnax.algos.policy.block import Caches
from turnax.algos.policy.details import Details
from turnax.algos.policy.inputs import plain_sequences
from turnax.algos.policy.kv_pool import stored_like
from turnax.algos.policy.sampling import no_top_tokens
from turnax.algos.policy.transformer import Transformer
from turnax.algos.sizes import next_multiple
from turnax.experiments.tasks.token_env import PAD

_LONGEST_DENSE_ROW = 96  # tokens. Up to here, reading a whole row beats gathering its used slots


class Contexts(NamedTuple):
    """The tokens so far, `[rows, T]`, and the model's state after the first `cached` of them."""

    tokens: jax.Array
    logp: jax.Array
    turn: jax.Array
    details: Details
    length: jax.Array
    cached: jax.Array
    hidden: jax.Array
    cache: Caches

    def append(
        self, tokens: jax.Array, logp: Any = 0.0, turn: Any = -1, details: Details | None = None
    ) -> "Contexts":
        """Adds each row's tokens other than `PAD`."""
        real = tokens != PAD
        index = jnp.where(real, self.length[:, None] + real.cumsum(-1) - 1, self.tokens.shape[1])
        where = jnp.arange(len(tokens))[:, None], index
        added = {name: self.details[name].at[where].set(x) for name, x in (details or {}).items()}
        return self._replace(
            tokens=self.tokens.at[where].set(tokens),
            logp=self.logp.at[where].set(logp),
            turn=self.turn.at[where].set(turn),
            details={**self.details, **added},
            length=self.length + real.sum(-1),
        )

    def observe(self, tokens: jax.Array) -> tuple["Contexts", jax.Array]:
        """Adds the tokens where they leave room for an answer, and says where they did."""
        fits = self.length + (tokens != PAD).sum(-1) < self.tokens.shape[1]
        return self.append(jnp.where(fits[:, None], tokens, PAD)), fits


def empty_contexts(model: Transformer, rows: int, width: int, top: int) -> Contexts:
    return Contexts(
        tokens=jnp.zeros((rows, width), jnp.int32),
        logp=jnp.zeros((rows, width), jnp.float32),
        turn=jnp.full((rows, width), -1, jnp.int32),
        details=no_top_tokens((rows, width), top, model.arch.vocab_size),
        length=jnp.zeros(rows, jnp.int32),
        cached=jnp.zeros(rows, jnp.int32),
        hidden=jnp.zeros((rows, model.arch.width), jnp.float32),
        cache=model.empty_cache(rows * width),
    )


class CompiledDecoder(NamedTuple):
    model: Transformer
    weights: decoding.Weights
    temperature: jax.Array
    stop_ids: np.ndarray
    block: int  # tokens of each row in one pass of prefill
    contexts_at_once: int  # in one pass over whole contexts
    top: int = 0  # how many of the likeliest tokens are reported with each draw

    def restart(self, tokens: jax.Array, live: jax.Array, width: int) -> tuple[Contexts, jax.Array]:
        """Makes new contexts of these tokens, and says which leave room for an answer.

        Only those of live rows are computed, and equal ones once.
        """
        contexts, fits = empty_contexts(self.model, len(tokens), width, self.top).observe(tokens)
        is_wanted = live & fits
        longest = min(tokens.shape[1], width)
        if longest > _LONGEST_DENSE_ROW:
            return contexts, fits  # `generate` prefills them a block at a time

        whole = jnp.where(
            jnp.arange(longest) < contexts.length[:, None], contexts.tokens[:, :longest], PAD
        )
        first = first_equal_row(whole, is_wanted)
        is_distinct = is_wanted & (first == jnp.arange(len(first)))
        hidden, cache = self._prefill(whole, is_distinct)

        place = jnp.where(is_wanted, (is_distinct.cumsum() - 1)[first], 0)
        room = [(0, 0), (0, 0), (0, width - longest), (0, 0)]

        def for_each_row(empty: jax.Array, computed: jax.Array) -> jax.Array:
            return stored_like(empty, jnp.pad(computed[:, place], room).reshape(empty.shape))

        cache = jax.tree.map(for_each_row, contexts.cache, cache)
        return contexts._replace(cached=contexts.length, hidden=hidden[place], cache=cache), fits

    def generate(
        self, contexts: Contexts, live: jax.Array, noise: jax.Array, turn: jax.Array
    ) -> tuple[Contexts, jax.Array]:
        """Samples a turn in each live row, and also gives its tokens, in the shape of `noise`."""
        next_token = functools.partial(
            decoding.next_token, self.model, self.weights, self.temperature
        )

        def decode(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            i, contexts, running, sampled = carry
            contexts = self._forward(contexts, running, 1)
            token, logp, details = next_token(contexts.hidden, noise[:, i], top=self.top)
            token = jnp.where(running, token, PAD)
            details = {name: x[:, None] for name, x in details.items()}
            contexts = contexts.append(token[:, None], logp[:, None], turn, details)
            has_room = (contexts.length < contexts.tokens.shape[1]) & (i + 1 < noise.shape[1])
            running &= has_room & ~jnp.isin(token, self.stop_ids)
            return i + 1, contexts, running, sampled.at[:, i].set(token)

        start = 0, self._forward(contexts, live, self.block), live, jnp.full(noise.shape, PAD)
        _, contexts, _, sampled = jax.lax.while_loop(lambda c: c[2].any(), decode, start)
        return contexts, sampled

    def _prefill(self, tokens: jax.Array, is_wanted: jax.Array) -> tuple[jax.Array, Caches]:
        """Computes the last hidden state and the `[G, rows, T, E]` cache of each wanted row.

        Their results come first, in order.
        """
        size = min(self.contexts_at_once, len(tokens))
        order = jnp.flatnonzero(is_wanted, size=next_multiple(len(tokens), size)).reshape(-1, size)

        def one_pass(rows: jax.Array) -> tuple[jax.Array, Caches]:
            last = (tokens[rows] != PAD).sum(-1, keepdims=True) - 1
            inputs = plain_sequences(jnp.maximum(tokens[rows], 0))._replace(wanted=last)
            hidden, cache = decoding.extend(self.model, self.weights, None, inputs)
            by_row = jax.tree.map(lambda x: x.reshape(len(x), size, -1, x.shape[-1]), cache)
            return hidden[None], by_row

        def add_pass(index: jax.Array, results: Any) -> Any:
            put = functools.partial(
                jax.lax.dynamic_update_slice_in_dim, start_index=index * size, axis=1
            )
            return jax.tree.map(put, results, one_pass(order[index]))

        def for_all_rows(like: jax.ShapeDtypeStruct) -> jax.Array:
            return jnp.zeros((like.shape[0], order.size, *like.shape[2:]), like.dtype)

        one_pass = jax.jit(one_pass)  # so that it is traced once
        empty = jax.tree.map(for_all_rows, jax.eval_shape(one_pass, order[0]))
        hidden, cache = jax.lax.fori_loop(0, -(-is_wanted.sum() // size), add_pass, empty)
        return hidden[0], cache

    def _forward(self, contexts: Contexts, rows: jax.Array, block: int) -> Contexts:
        """Runs the model over the tokens of `rows` that are not in the cache, `block` at a time."""
        slots = jnp.arange(contexts.tokens.size).reshape(contexts.tokens.shape)

        def pending(x: Contexts) -> jax.Array:
            return jnp.where(rows, jnp.minimum(x.length - x.cached, block), 0)

        def one_pass(x: Contexts) -> Contexts:
            count, index = pending(x), x.cached[:, None] + jnp.arange(block)
            tokens = jnp.take_along_axis(x.tokens, index, 1, mode="clip")
            inputs = decoding.Blocks(slots, x.cached, tokens, count).inputs()
            inputs = inputs._replace(wanted=jnp.maximum(count - 1, 0)[:, None])
            if slots.shape[1] <= _LONGEST_DENSE_ROW:
                inputs = inputs._replace(view=None)
            hidden, cache = decoding.extend(self.model, self.weights, x.cache, inputs)
            hidden = jnp.where(count[:, None] > 0, hidden, x.hidden)
            return x._replace(cached=x.cached + count, hidden=hidden, cache=cache)

        return jax.lax.while_loop(lambda x: pending(x).any(), one_pass, contexts)
