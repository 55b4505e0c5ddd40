"""The policy's log-probs of the trained tokens of a packed batch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from turnax.algos.packing import Packed, Tree
from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.attention import KV, Ancestry, View
from turnax.algos.policy.head import pool_stop_tokens, token_logprobs
from turnax.algos.policy.sharding import gather
from turnax.algos.policy.transformer import Inputs, Variables, forward, unembedding
from turnax.algos.policy.value_head import VALUE_HEAD, predict_values


class Scores(NamedTuple):
    """`[rows, T]` each. They mean something only at trained tokens."""

    logp: jax.Array
    entropy: jax.Array
    value: jax.Array | None = None  # before the token, if the weights have a value head


def tree_scores(
    arch: Architecture,
    variables: Variables,
    prefix: KV | None,
    packed: Packed,
    index: jax.Array,
    temperature: jax.Array,
    trains_entropy: bool = False,
    stop_ids: jax.Array | None = None,
) -> tuple[jax.Array, Scores]:
    """Runs micro-batch `index`. Returns which rows it holds, and their scores."""
    tree = jax.tree.map(lambda x: x[index], packed.trees)
    hidden, _ = forward(arch, variables, _inputs(tree), prefix)
    hidden, targets = hidden.reshape(-1, arch.width)[tree.source], (tree.target, tree.num_targets)
    table = gather(unembedding(arch, variables), arch.compute.dtype)
    scaled = hidden / temperature
    logp, entropy = token_logprobs(scaled, table, *targets, arch.compute, trains_entropy)
    if stop_ids is not None:
        logp = pool_stop_tokens(logp, scaled, table, tree.target, stop_ids, arch.compute)
    scores = [logp, entropy]
    if VALUE_HEAD in variables:
        scores.append(predict_values(variables[VALUE_HEAD], hidden))
    where = jnp.take(packed.target_index, tree.rows, axis=0, fill_value=0)
    return tree.rows, Scores(*(x[where] for x in scores))


def _inputs(tree: Tree) -> Inputs:
    blocks, width = tree.path.shape
    tokens, depth, first, last = (jnp.reshape(x, (blocks, -1)) for x in tree[:4])
    own = jnp.arange(tokens.size).reshape(blocks, -1)
    slots = jnp.hstack([own, tree.path])
    listed = jnp.hstack([jnp.ones_like(own, bool), jnp.arange(width) < depth[:, :1]])
    ancestor = (slots[:, None] <= own[..., None]) & (
        first[..., None] <= last.ravel()[slots][:, None]
    )
    return Inputs(
        tokens,
        depth,
        View(slots, listed[:, None] & ancestor, ancestry=Ancestry(first, last, depth)),
    )
