"""The updates on one batch: epochs, minibatches, and the old and reference log-probs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from turnax.algos.arrays import Array, jit_to_host, library_of
from turnax.algos.batch import Batch, Rows, rows_of
from turnax.algos.curriculum import mastery_factor
from turnax.algos.keys import subkey
from turnax.algos.learner import Learner
from turnax.algos.objectives import PolicyGradient
from turnax.algos.optimizers import Optimizer
from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Trajectory
from turnax.algos.update import TrainState


class Minibatches(struct.PyTreeNode):
    group_size: int = struct.field(pytree_node=False)
    count: int = struct.field(pytree_node=False, default=1)  # in each epoch
    epochs: int = struct.field(pytree_node=False, default=1)


class UpdateRule(struct.PyTreeNode):
    objective: PolicyGradient
    optimizer: Optimizer  # with this step's learning rate
    minibatches: Minibatches
    temperature: float = 1.0
    monitored_token: int | None = None  # whose clipping is measured
    most_tokens: int | None = struct.field(pytree_node=False, default=None)  # sampled in one row
    # Otherwise an episode without an advantage has no gradient, and is left out of the passes.
    needs_every_row: bool = struct.field(pytree_node=False, default=True)
    follows_mastery: bool = struct.field(pytree_node=False, default=False)
    reads_reference: bool = struct.field(pytree_node=False, default=True)  # if there is one

    def scheduled(self, fresh: Trajectory) -> "UpdateRule":
        """Lowers the rate as these episodes' tasks are mastered, if that is the schedule."""
        if not self.follows_mastery:
            return self
        by_group = -1, self.minibatches.group_size
        factor = mastery_factor(fresh.success.reshape(by_group), fresh.valid.reshape(by_group))
        rate = self.optimizer.learning_rate * factor
        return self.replace(optimizer=self.optimizer.replace(learning_rate=rate))


class Updates(NamedTuple):
    metrics: dict[str, Array]  # [epochs × minibatches], and NaN where there was nothing to train
    learning_rate: Array


def update_over_minibatches(
    rule: UpdateRule,
    learner: Learner,
    train: TrainState,
    reference: Variables | None,
    batch: Batch,
    key: jax.Array,
) -> tuple[TrainState, Updates]:
    """Takes an optimiser step on each minibatch of whole groups, in each epoch."""
    rows = _training_rows(rule, batch)
    order, is_first = _shuffle(rule.minibatches, batch.episodes.task, key)
    rows = _with_log_probs(rule, learner, rows, order[: rule.minibatches.count], train, reference)

    def update(train: TrainState, minibatch: tuple[Array, Array]) -> tuple[TrainState, Any]:
        episodes, is_on_policy = minibatch
        objective = rule.objective.replace(on_policy=is_on_policy)
        own_rows = _with_a_gradient_row(rows.take(episodes))
        return learner.update(train, own_rows, objective, rule.optimizer, rule.temperature)

    has_tokens = rows.targets.mask.any(-1)[order].any(-1)
    is_needed = has_tokens | ~has_tokens.any()  # a batch with none is still measured
    train, metrics = learner.scan(update, train, (order, is_first), where=is_needed)
    return train, Updates(metrics, rule.optimizer.learning_rate)


def _training_rows(rule: UpdateRule, batch: Batch) -> Rows:
    episodes = batch.episodes
    is_monitored = None if rule.monitored_token is None else episodes.tokens == rule.monitored_token
    rows = rows_of(
        episodes,
        episodes.trained,
        advantages=batch.advantages,
        sampler_logp=episodes.logp,
        old_values=batch.values,
        returns=batch.returns,
        monitored=is_monitored,
        details=episodes.details,
    )
    needs_grad = batch.advantages.any(-1) | rule.needs_every_row
    return rows._replace(needs_grad=needs_grad, most_trained=rule.most_tokens)


@jit_to_host
def _shuffle(minibatches: Minibatches, episodes: Array, key: jax.Array) -> tuple[Array, Array]:
    """Lists the episodes of each update, and marks the first update."""
    groups = jnp.arange(len(episodes)).reshape(-1, minibatches.group_size)
    keys = jax.random.split(subkey(key, "order"), minibatches.epochs)
    shuffled = jax.vmap(jax.random.permutation, (0, None))(keys, groups)
    updates = minibatches.epochs * minibatches.count
    return shuffled.reshape(updates, -1), jnp.arange(updates) == 0


def _with_log_probs(
    rule: UpdateRule,
    learner: Learner,
    rows: Rows,
    epoch: Array,
    train: TrainState,
    reference: Variables | None,
) -> Rows:
    """Adds the old log-probs, and the reference's.

    The old ones are the trainer's own. The sampler's differ by rounding, which in bfloat16 is
    enough for a narrow clip to act on weights that have not moved.
    """
    xp = library_of(rows.tokens)
    sampled: Array = rows.targets.sampler_logp  # which stays where the gradient is zero anyway

    def log_probs(variables: Variables, rows: Rows, first: int) -> Array:
        if first == len(epoch):
            return sampled

        def score(_: None, episodes: Array) -> tuple[None, Array]:
            return None, learner.score(variables, rows.take(episodes), rule.temperature)

        # In the shapes of the updates, which then round alike.
        _, scores = learner.scan(score, None, epoch[first:])
        scores = xp.concatenate([sampled[epoch[:first]], scores]).reshape(sampled.shape)
        return xp.where(rows.needs_grad[:, None], scores[epoch.ravel().argsort()], sampled)

    # The first update is on-policy, so its rows need scoring only if they come again.
    first = 1 if rule.minibatches.epochs == 1 else 0
    targets = rows.targets._replace(old_logp=log_probs(train.variables, rows, first))
    if reference is not None and rule.reads_reference:
        # The reference chooses its own experts.
        unrouted = rows._replace(targets=rows.targets._replace(details=None))
        targets = targets._replace(ref_logp=log_probs(train.frozen | reference, unrouted, 0))
    return rows._replace(targets=targets)


def _with_a_gradient_row(rows: Rows) -> Rows:
    """Even a minibatch with no gradient measures the gap to the sampler, on one row."""
    places = library_of(rows.tokens).arange(len(rows.tokens))
    is_stand_in = (places == rows.targets.mask.any(-1).argmax()) & ~rows.needs_grad.any()
    return rows._replace(needs_grad=rows.needs_grad | is_stand_in)
