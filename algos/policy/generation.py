"""Samples whole turns in one compiled loop, with speculative decoding (arXiv 2211.17192).

A pass runs a block of tokens for each distinct context: its newest token, and then a draft of
those that follow. The token at each position is drawn by inverting the model's CDF at a number
that was fixed beforehand, and the draft is kept as far as it equals what was drawn. So a draft
decides only how many tokens a pass gives, and never which ones or their log-probs.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from turnax.algos.policy import decoding, drafting
from turnax.algos.policy.block import Caches
from turnax.algos.policy.sampling import no_top_tokens
from turnax.algos.policy.sharding import AXIS
from turnax.algos.policy.transformer import Transformer


class PassShape(NamedTuple):
    blocks: int  # contexts; any more take it in turns
    width: int  # 1 for no draft
    keys: int | None = None  # in a cache of rows, the positions that are read. Block b is row b
    top: int = 0  # how many of the likeliest tokens are reported with each draw


class Prefill(NamedTuple):
    """The blocks of up to P passes. Each adds `size` tokens to a row that has `start` of them."""

    row: jax.Array  # [P, B]
    start: jax.Array  # [P, B]
    size: jax.Array  # [P, B]
    tokens: jax.Array  # [P, B, Q]
    passes: jax.Array  # [1] how many are in use


class Sequences(NamedTuple):
    """Row r has `cached[r]` tokens in the KV cache, and then its newest token."""

    tokens: jax.Array  # [R, T]
    logp: jax.Array  # [R, T] of the tokens that this loop has drawn
    slots: jax.Array  # [R, T]
    cached: jax.Array  # [R]
    running: jax.Array  # [R]
    free: Any  # [slots] a pool's unused slots, from `used` on, or None for a cache of rows
    used: jax.Array  # [1]
    passes: jax.Array  # [R] how many each row has been in
    details: Any = None  # [R, T, ...] of the tokens that this loop has drawn


class Sampling(NamedTuple):
    noise: jax.Array  # [R, T] the uniform number from which each position is drawn
    last: jax.Array  # [R] the last position that may be drawn
    temperature: jax.Array  # [R]


class Until(NamedTuple):
    """When the loop ends. Each is `[1]`."""

    running: jax.Array  # rows, at most
    passes: jax.Array
    # Outside this range of distinct contexts, a pass of another shape would be cheaper.
    fewest_contexts: jax.Array
    most_contexts: jax.Array


class _Contexts(NamedTuple):
    block: jax.Array  # [R] past the last for a row that is not in this pass
    leader: jax.Array  # [B] one of the block's rows, or past the last
    distinct: jax.Array  # [] whether or not they are in this pass


_Carry = tuple[jax.Array, Caches, Sequences, _Contexts, jax.Array]


def prefill(
    model: Transformer, weights: decoding.Weights, cache: Caches, slots: jax.Array, work: Prefill
) -> Caches:
    """Adds blocks to the cache, a pass at a time.

    `slots` is as in `Sequences`, and may end after the last position of any block.
    """

    def one_pass(i: jax.Array, cache: Caches) -> Caches:
        blocks = decoding.Blocks(slots[work.row[i]], work.start[i], work.tokens[i], work.size[i])
        return decoding.extend(model, weights, cache, blocks.inputs())[1]

    filled: Caches = jax.lax.fori_loop(0, work.passes[0], one_pass, cache)
    return filled


def copy_rows(cache: Caches, pairs: jax.Array, count: jax.Array) -> Caches:
    """In a cache of rows, copies row `pairs[i, 0]` over `pairs[i, 1]`, for each i < `count[0]`."""

    def copy(i: jax.Array, cache: Caches) -> Caches:
        def within(x: jax.Array) -> jax.Array:
            row = jax.lax.dynamic_slice_in_dim(x, pairs[i, 0], 1, axis=1)
            return jax.lax.dynamic_update_slice_in_dim(x, row, pairs[i, 1], axis=1)

        return tuple(jax.tree.map(within, cache))

    copied: Caches = jax.lax.fori_loop(0, count[0], copy, cache)
    return copied


def generate(
    model: Transformer,
    shape: PassShape,
    is_sharded: bool,
    weights: decoding.Weights,
    cache: Caches,
    sequences: Sequences,
    sampling: Sampling,
    until: Until,
    stop_ids: jax.Array,
    drafts: jax.Array | None,
) -> tuple[Caches, Sequences]:
    def goes_on(carry: _Carry) -> jax.Array:
        count, _, x, contexts, in_last_pass = carry
        distinct = contexts.distinct
        suits = (until.fewest_contexts <= distinct) & (distinct <= until.most_contexts)
        # A row that had to wait for its turn in the last pass is no straggler.
        has_waited = (x.running & ~in_last_pass).any()
        has_work = (count < until.passes) & (has_waited | (x.running.sum() > until.running))
        (more,) = has_work & (suits | (count == 0))
        fits = _is_within_keys(x, shape)
        if is_sharded:  # devices that share the weights must all be in every pass
            return jnp.asarray(jax.lax.pmax(more, AXIS) & jax.lax.pmin(fits, AXIS))
        return jnp.asarray(more & fits)

    def one_pass(carry: _Carry) -> _Carry:
        count, cache, x, (block, leader, _), _ = carry
        batch = _blocks(x, leader, drafts, shape)
        inputs = batch.inputs(is_each_row=shape.keys is not None)
        hidden, cache = decoding.extend(model, weights, cache, inputs)

        offsets = jnp.arange(shape.width)
        drawn_at = x.cached[:, None] + 1 + offsets
        drawn = decoding.next_token(
            model,
            weights,
            jnp.repeat(sampling.temperature[leader], shape.width),
            hidden,
            jnp.take_along_axis(sampling.noise, drawn_at, 1, mode="clip").ravel(),
            (block[:, None] * shape.width + offsets).ravel(),
            shape.top,
        )
        drawn = jax.tree.map(lambda x: x.reshape(*drawn_at.shape, *x.shape[1:]), drawn)
        ends = jnp.isin(drawn.token, stop_ids) | (drawn_at >= sampling.last[:, None])
        follows = (drawn.token[:, :-1] == batch.tokens[block, 1:]) & ~ends[:, :-1]
        kept = jnp.hstack([block[:, None] < shape.blocks, follows]).cumprod(-1).astype(bool)
        x = _appended(x, block, kept, drawn, shape)
        x = x._replace(running=x.running & ~(ends & kept).any(-1))
        return count + 1, cache, x, _contexts(x, sampling, shape), kept[:, 0]

    no_details = no_top_tokens(sequences.tokens.shape, shape.top, model.arch.vocab_size)
    sequences = sequences._replace(details=no_details)
    contexts = _contexts(sequences, sampling, shape)
    start = jnp.int32(0), cache, sequences, contexts, sequences.running
    return jax.lax.while_loop(goes_on, one_pass, start)[1:3]


def _is_within_keys(x: Sequences, shape: PassShape) -> jax.Array:
    """Tells whether a pass would stay within the positions that its shape reads."""
    length = x.tokens.shape[1]
    ends = jnp.minimum(x.cached + shape.width, length)
    return jnp.all(ends <= (shape.keys or length), where=x.running)


def _contexts(x: Sequences, sampling: Sampling, shape: PassShape) -> _Contexts:
    """In a pool, contexts are equal if they end with the same slot and token.

    Those with most tokens to go come first, so that none is left to finish alone.
    """
    rows = jnp.arange(len(x.cached))
    most = shape.blocks
    if shape.keys is not None:
        own = jnp.where(x.running, rows, most)
        return _Contexts(block=own, leader=own, distinct=x.running.sum())

    previous = jnp.where(x.cached > 0, x.slots[rows, x.cached - 1], -1)
    to_go = jnp.where(x.running, sampling.last - x.cached, 0)
    keys = -to_go, previous, x.tokens[rows, x.cached], sampling.temperature.view(jnp.int32)
    *ordered, order = jax.lax.sort((*keys, rows), num_keys=len(keys))
    is_first = jnp.diff(jnp.stack(ordered), prepend=-2).any(0).at[0].set(True)
    number = jnp.zeros_like(rows).at[order].set(is_first.cumsum() - 1)
    block = jnp.where(x.running, jnp.minimum(number, most), most)
    leader = jnp.full(most, len(rows)).at[block].min(rows)
    return _Contexts(block, leader, number.max(where=x.running, initial=-1) + 1)


def _blocks(
    x: Sequences, leader: jax.Array, drafts: jax.Array | None, shape: PassShape
) -> decoding.Blocks:
    """Each leader's newest token and a draft, in the next free slots."""
    start, room = x.cached[leader], x.tokens.shape[1] - x.cached[leader]
    recent = jnp.maximum(start[:, None] + jnp.arange(1 - drafting.HISTORY, 1), 0)
    tokens = x.tokens[leader[:, None], recent]
    for _ in range(shape.width - 1):
        guess = drafting.draft(drafts, tokens[:, -drafting.HISTORY :])
        tokens = jnp.hstack([tokens, guess[:, None]])
    new = jnp.arange(shape.blocks)[:, None], start[:, None] + jnp.arange(shape.width)
    slots = x.slots[leader, : shape.keys].at[new].set(_next_free(x, shape))
    size = jnp.where(leader < len(x.cached), jnp.minimum(room, shape.width), 0)
    return decoding.Blocks(slots, start, tokens[:, -shape.width :], size)


def _next_free(x: Sequences, shape: PassShape) -> jax.Array:
    """Returns the `[B, Q]` slots that a pass writes."""
    if x.free is None:
        positions = x.cached[:, None] + jnp.arange(shape.width)
        return jnp.take_along_axis(x.slots, positions, axis=1, mode="clip")
    size = shape.blocks * shape.width
    return jax.lax.dynamic_slice(x.free, x.used, [size]).reshape(shape.blocks, shape.width)


def _appended(
    x: Sequences,
    block: jax.Array,
    kept: jax.Array,
    drawn: decoding.Drawn,
    shape: PassShape,
) -> Sequences:
    """With the `[R, Q]` tokens that are kept. The slots of rejected drafts stay free."""
    rows, slots = jnp.arange(len(block))[:, None], _next_free(x, shape)
    at = jnp.where(kept, x.cached[:, None] + jnp.arange(shape.width), x.tokens.shape[1])
    is_used = jnp.zeros(slots.shape, bool).at[block].max(kept).ravel()
    if x.free is not None:
        used_first = slots.ravel()[jnp.argsort(~is_used)]
        x = x._replace(
            slots=x.slots.at[rows, at].set(slots[block]),
            free=jax.lax.dynamic_update_slice(x.free, used_first, x.used),
        )
    return x._replace(
        tokens=x.tokens.at[rows, at + 1].set(drawn.token),
        logp=x.logp.at[rows, at + 1].set(drawn.logp),
        details={
            name: x.details[name].at[rows, at + 1].set(y) for name, y in drawn.details.items()
        },
        cached=x.cached + kept.sum(-1),
        used=x.used + is_used.sum(),
        passes=x.passes + kept[:, 0],
    )
