"""The gated delta rule (arXiv 2412.06464), a token or a chunk of tokens at a time.

Each head has a memory S, which maps keys to values. A token with a decay α and a rate β does

    S ← αS + β k (v − αSᵀk)ᵀ,    and reads Sᵀq.

In the einsums, n counts chunks, h heads, i and j a chunk's tokens, k and l a key's width, and v a
value's. All of it is float32, since a memory's rounding errors would add up over a context.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

_CHUNK = 64  # tokens
_einsum = functools.partial(jnp.einsum, precision="highest")


class Writes(NamedTuple):
    """Each is `[B, Q, H, ...]`. A token whose last two are 0 leaves the memory as it is."""

    queries: jax.Array
    keys: jax.Array
    values: jax.Array
    rate: jax.Array  # [B, Q, H]
    log_decay: jax.Array  # [B, Q, H]


def delta_step(memory: jax.Array, writes: Writes) -> tuple[jax.Array, jax.Array]:
    """Returns what blocks of one token read, and their `[B, H, k, v]` memories after it."""
    q, k, v, rate, log_decay = (x[:, 0] for x in writes)
    decayed = memory * jnp.exp(log_decay)[..., None, None]
    # Both read the old memory, so that one pass over it serves them.
    by_key, by_query = ((decayed * x[..., None]).sum(-2) for x in (k, q))
    change = rate[..., None] * (v - by_key)
    out = by_query + (q * k).sum(-1, keepdims=True) * change
    return out[:, None], decayed + k[..., None] * change[..., None, :]


def delta_chunks(
    first: jax.Array, parents: jax.Array, writes: Writes
) -> tuple[jax.Array, jax.Array]:
    """Returns what the tokens read, and each block's memory after its last.

    Block b goes on from the earlier block `parents[b]`. Where that is −1, it starts from `first`,
    which has one memory for each block, or one for all.
    """
    blocks, tokens, heads = writes.rate.shape
    size = min(_CHUNK, tokens)
    per_block = -(-tokens // size)

    def in_chunks(x: jax.Array) -> jax.Array:
        x = jnp.pad(
            x.reshape(blocks, tokens, heads, -1), [(0, 0), (0, -tokens % size), (0, 0), (0, 0)]
        )
        return x.reshape(-1, size, *x.shape[2:]).swapaxes(1, 2)

    q, k, v, rate, log_decay = map(in_chunks, writes)
    so_far = log_decay.cumsum(2)
    between = jnp.exp(jnp.where(jnp.tri(size, dtype=bool), so_far - so_far.mT, -jnp.inf))

    # A token's change depends on the chunk's earlier ones. Solved for, it is `fresh - recall S`.
    overlap = _einsum("nhik,nhjk->nhij", rate * k, k) * between
    right = rate * jnp.concatenate([v, k * jnp.exp(so_far)], axis=-1)
    solved = _einsum("nhij,nhjv->nhiv", _unit_lower_inverse(overlap), right)
    fresh, recall = jnp.split(solved, [v.shape[-1]], axis=-1)

    # So a whole chunk turns S into `factor S + term`.
    at_end = k * jnp.exp(so_far[:, :, -1:] - so_far)
    decay = jnp.exp(so_far[:, :, -1:]) * jnp.eye(k.shape[-1])
    factor = decay - _einsum("nhik,nhil->nhkl", at_end, recall)
    term = _einsum("nhik,nhiv->nhkv", at_end, fresh)

    own = len(first) + jnp.arange(blocks * per_block).reshape(blocks, per_block)
    root = jnp.minimum(jnp.arange(blocks), len(first) - 1)
    source = (own - 1).at[:, 0].set(jnp.where(parents >= 0, own[parents, -1], root)).ravel()
    memories = _chain(first, factor, term, source)

    before = memories[source]
    change = fresh - _einsum("nhik,nhkv->nhiv", recall, before)
    within = _einsum("nhik,nhjk->nhij", q, k) * between
    out = _einsum("nhik,nhkv->nhiv", q * jnp.exp(so_far), before)
    out += _einsum("nhij,nhjv->nhiv", within, change)
    out = out.swapaxes(1, 2).reshape(blocks, -1, heads, v.shape[-1])
    return out[:, :tokens], memories[own[:, -1]]


def _unit_lower_inverse(x: jax.Array) -> jax.Array:
    """Inverts I + L, where L is what lies below the diagonal, in blocks that double in size.

    This takes only matmuls. `solve_triangular` can deadlock XLA's threads on a CPU with few cores.
    """
    size = x.shape[-1]
    inverse = jnp.broadcast_to(jnp.eye(size), x.shape)
    for level in range((size - 1).bit_length()):
        block = jnp.arange(size) // 2**level
        joins_pair = (block[:, None] % 2 == 1) & (block == block[:, None] - 1)
        coupled = _einsum("nhij,nhjk->nhik", inverse, jnp.where(joins_pair, x, 0))
        inverse -= _einsum("nhij,nhjk->nhik", coupled, inverse)
    return inverse


@jax.custom_vjp
def _chain(first: jax.Array, factor: jax.Array, term: jax.Array, source: jax.Array) -> jax.Array:
    """Appends `factor[n] S + term[n]` to the list `first`, where S is entry `source[n]` of it."""

    def append(n: jax.Array, memories: jax.Array) -> jax.Array:
        memory = _einsum("hkl,hlv->hkv", factor[n], memories[source[n]]) + term[n]
        return memories.at[len(first) + n].set(memory)

    return jnp.asarray(jax.lax.fori_loop(0, len(term), append, jnp.concatenate([first, term])))


def _forward(*inputs: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    _, factor, _, source = inputs
    memories = _chain(*inputs)
    return memories, (memories, factor, source)


def _backward(saved: tuple[jax.Array, ...], d_memories: jax.Array) -> tuple[jax.Array | None, ...]:
    # Automatic differentiation would add a whole list of zeros for each chunk.
    memories, factor, source = saved
    given = len(memories) - len(factor)

    def pass_back(step: jax.Array, d_memories: jax.Array) -> jax.Array:
        n = len(factor) - 1 - step
        d_source = _einsum("hkl,hkv->hlv", factor[n], d_memories[given + n])
        return d_memories.at[source[n]].set(d_memories[source[n]] + d_source)

    d_first, d_term = jnp.split(jax.lax.fori_loop(0, len(factor), pass_back, d_memories), [given])
    return d_first, _einsum("nhkv,nhlv->nhkl", d_term, memories[source]), d_term, None


_chain.defvjp(_forward, _backward)
