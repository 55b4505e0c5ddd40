"""The policy's log-probs of the trained tokens of a packed batch."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from turnax.algos.packing.packed import Packed
from turnax.algos.policy.block import Caches
from turnax.algos.policy.compute import MASK_VALUE
from turnax.algos.policy.details import ROUTES, TOP_IDS, Details
from turnax.algos.policy.experts import routes_at
from turnax.algos.policy.head import other_logprobs, pool_stop_tokens, token_logprobs
from turnax.algos.policy.inputs import Inputs
from turnax.algos.policy.transformer import Transformer, Variables
from turnax.algos.policy.value_head import VALUE_HEAD, predict_values


class Scores(NamedTuple):
    """`[rows, T]` each. They mean something only at trained tokens."""

    logp: jax.Array
    entropy: jax.Array
    value: jax.Array | None = None  # before the token, if the weights have a value head
    top_logp: jax.Array | None = None  # [rows, T, k] of the sampler's likeliest, if it gave them
    # The share of layers whose router would not have chosen the sampler's experts.
    rerouted: jax.Array | None = None


def micro_batch_scores(
    model: Transformer,
    variables: Variables,
    prefix: Caches | None,
    packed: Packed,
    index: jax.Array,
    temperature: jax.Array,
    details: Details,
    trains_entropy: bool = False,
    stop_ids: jax.Array | None = None,
) -> tuple[jax.Array, Scores]:
    """Runs micro-batch `index`. Returns which rows it holds, and their scores.

    `details` are those of all the batch's rows.
    """
    micro_batch = packed.micro_batch(index)
    policy = model.bind(variables)
    inputs = micro_batch.inputs()
    if ROUTES in details:
        row, position = micro_batch.origins()
        routes = details[ROUTES].at[row, position + 1].get(mode="fill", fill_value=-1)
        inputs = inputs._replace(routes=routes)
    hidden, cache = policy.hidden_states(inputs, prefix)
    hidden = hidden.reshape(-1, model.arch.width)[micro_batch.source]
    tokens = micro_batch.target
    chex.assert_shape(hidden, (len(tokens), model.arch.width))

    table = policy.unembedding()
    scaled = hidden / temperature
    logp, entropy = token_logprobs(
        scaled, table, tokens, micro_batch.num_targets, model.compute, trains_entropy
    )
    if stop_ids is not None:
        logp = pool_stop_tokens(logp, scaled, table, tokens, stop_ids, model.compute)
    value = predict_values(variables[VALUE_HEAD], hidden) if VALUE_HEAD in variables else None

    places = jnp.take(packed.target_index, micro_batch.rows, axis=0, fill_value=0)
    by_target = Scores(logp, entropy, value, rerouted=_rerouted(inputs, cache, micro_batch.source))
    scores: Scores = jax.tree.map(lambda x: x[places], by_target)
    if TOP_IDS in details:
        own_ids = jnp.take(details[TOP_IDS], micro_batch.rows, axis=0, fill_value=-1)
        ids = jnp.zeros((len(tokens), own_ids.shape[-1]), jnp.int32).at[places].max(own_ids)
        top_logp = other_logprobs(logp, scaled, table, tokens, ids, model.compute)
        # Rows that share a target may rank a near tie differently. It then counts as unreported.
        top_logp = jnp.where(ids[places] == own_ids, top_logp[places], MASK_VALUE)
        scores = scores._replace(top_logp=top_logp)
    return micro_batch.rows, scores


def _rerouted(inputs: Inputs, cache: Caches, source: jax.Array) -> jax.Array | None:
    """Compares the routers' own choices with the replayed ones, at the tokens that predict."""
    if inputs.routes is None:
        return None
    by_token = jnp.arange(inputs.tokens.size).reshape(inputs.tokens.shape)
    slots = inputs.select(by_token).ravel()[source]
    replayed = inputs.routes.reshape(-1, *inputs.routes.shape[2:])[slots]
    is_own = (replayed[..., None] == routes_at(cache, slots)[..., None, :]).any(-1).all(-1)
    has_experts = replayed[..., 0] >= 0
    return (has_experts & ~is_own).sum(-1) / jnp.maximum(has_experts.sum(-1), 1)
