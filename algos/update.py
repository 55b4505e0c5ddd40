"""The one update that every stage and algorithm uses.

These functions see one device's share of a batch, and name the axis `AXIS` that joins the shares.
They run under `jax.pmap` or `jax.shard_map`. A weight is whole on each device, or is a `Shard`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from turnax.algos.logprobs import Scores, tree_scores
from turnax.algos.objectives import Measurements, Objective, Targets
from turnax.algos.packing import Packed
from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.attention import KV
from turnax.algos.policy.sharding import AXIS, global_norm, has_shards, sum_over_devices
from turnax.algos.policy.transformer import Variables, encode_prefix
from turnax.algos.policy.value_head import VALUE_HEAD
from turnax.algos.reductions import safe_ratio

Metrics = dict[str, jax.Array]


class TrainState(NamedTuple):
    trained: Variables
    frozen: Variables  # the base weights under LoRA, and any adapters that were trained earlier
    opt_state: Any

    @property
    def policy(self) -> Variables:
        """What is trained, less any value head."""
        return {name: tree for name, tree in self.trained.items() if name != VALUE_HEAD}

    @property
    def variables(self) -> Variables:
        return self.frozen | self.policy


class Optimizer(NamedTuple):
    """AdamW after clipping by the global norm. The numbers are traced."""

    learning_rate: float
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    b1: float = 0.9
    b2: float = 0.99
    value_head_factor: float = 1.0  # on the learning rate, since a new head has far to go

    def transformation(self, grad_norm: ArrayLike = 0.0) -> optax.GradientTransformation:
        """It is given the norm, since a device may hold only a shard of the gradient."""
        scale = self.max_grad_norm / jnp.maximum(grad_norm, self.max_grad_norm)
        return optax.chain(
            optax.scale(scale),
            optax.adamw(self.learning_rate, self.b1, self.b2, weight_decay=self.weight_decay),
        )


class UpdateBatch(NamedTuple):
    prefix: jax.Array  # [P] tokens
    packed: Packed  # may leave out rows whose gradient is zero
    targets: Targets  # of all episodes, each with its rows end to end
    temperature: jax.Array  # []
    stop_ids: jax.Array | None = None  # if given, `score` counts these tokens as one

    def by_row(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(self.packed.target_index.shape), tree)

    def by_episode(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(self.targets.turn.shape), tree)


def update(
    arch: Architecture,
    state: TrainState,
    batch: UpdateBatch,
    objective: Objective,
    optimizer: Optimizer,
) -> tuple[TrainState, Metrics]:
    """One optimiser step. A non-finite gradient leaves the state as it was, and sets `skipped`."""
    grads, metrics = gradient(arch, state, batch, objective)
    norm = global_norm(grads)
    finite = jnp.isfinite(norm)

    def step(trained: Variables, opt_state: Any) -> tuple[Any, Any]:
        changes: Any
        changes, opt_state = optimizer.transformation(norm).update(grads, opt_state, trained)
        if VALUE_HEAD in changes:
            changes[VALUE_HEAD] = optax.tree.scale(optimizer.value_head_factor, changes[VALUE_HEAD])
        return optax.apply_updates(trained, changes), opt_state

    # A branch, since choosing between two results would hold the whole state twice.
    trained, opt_state = jax.lax.cond(finite, step, lambda *x: x, state.trained, state.opt_state)
    metrics |= {"grad_norm": norm, "skipped": 1.0 - finite}
    return TrainState(trained, state.frozen, opt_state), metrics


def gradient(
    arch: Architecture, state: TrainState, batch: UpdateBatch, objective: Objective
) -> tuple[Variables, Metrics]:
    """The whole batch's gradient, however it is cut into devices and micro-batches."""
    chex.assert_equal_shape(jax.tree.leaves(batch.targets))
    trained, frozen = _per_device((state.trained, state.frozen))
    batch, no_scores = _in_step(batch, state), _no_scores(batch, trained)
    count = jax.lax.psum(objective.loss(batch.by_episode(no_scores), batch.targets)[1], AXIS)
    total_of = _share_of_total(arch, frozen | trained, batch, objective)

    # The prefix runs once. Micro-batches add up the gradient of its keys and values, and that sum
    # goes back through it once.
    prefix, through_prefix = jax.vjp(
        lambda t: encode_prefix(arch, frozen | t, batch.prefix), trained
    )

    def part_of_loss(inputs: tuple[Variables, KV | None], index: jax.Array) -> tuple[Any, Any]:
        variables, prefix = frozen | inputs[0], inputs[1]
        where = batch.packed, index, batch.temperature, objective.trains_entropy
        rows, scores = tree_scores(arch, variables, prefix, *where)
        return safe_ratio(total_of(rows, scores), count), (rows, scores)

    def accumulate(index: jax.Array, carry: tuple[Any, Scores]) -> tuple[Any, Scores]:
        totals, all_scores = carry
        run = jax.value_and_grad(part_of_loss, has_aux=True)
        (loss, (rows, scores)), grads = run((trained, prefix), index)
        return optax.tree.add(totals, (loss, grads)), _put(all_scores, rows, scores)

    zeros = _per_device(jnp.zeros(())), optax.tree.zeros_like((trained, prefix))
    (loss, (grads, d_prefix)), scores = jax.lax.fori_loop(
        0, batch.packed.num_trees, accumulate, (zeros, no_scores)
    )
    loss = jax.lax.psum(loss, AXIS)
    grads = sum_over_devices(optax.tree.add(grads, *through_prefix(d_prefix)))

    packed = jnp.zeros_like(scores.logp, bool).at[batch.packed.trees.rows].set(True)
    scores = batch.by_episode(scores)
    turn = jnp.where(batch.by_episode(packed), batch.targets.turn, -1)
    targets = batch.targets._replace(turn=turn)
    measured = objective.measure(_masked(scores, targets), targets)
    return grads, {"loss": loss} | _reduce(measured | {"entropy": (scores.entropy, targets.mask)})


def score(arch: Architecture, variables: Variables, batch: UpdateBatch) -> Scores:
    """The scores of the batch's trained tokens, with no gradient, and 0 elsewhere."""
    batch, prefix = _in_step(batch, variables), encode_prefix(arch, variables, batch.prefix)

    def add(index: jax.Array, scores: Scores) -> Scores:
        where = batch.packed, index, batch.temperature
        part = tree_scores(arch, variables, prefix, *where, stop_ids=batch.stop_ids)
        return _put(scores, *part)

    scores = jax.lax.fori_loop(0, batch.packed.num_trees, add, _no_scores(batch, variables))
    return _masked(batch.by_episode(scores), batch.targets)


def _share_of_total(
    arch: Architecture, variables: Variables, batch: UpdateBatch, objective: Objective
) -> Callable[[jax.Array, Scores], jax.Array]:
    """A micro-batch's share of the loss's total, from which rows it holds and their scores.

    The rows of a split episode may be in several micro-batches, and a loss such as GSPO's reads
    them all. So a forward pass comes first, and each row gets its part of the loss's gradient.
    """

    def of_whole_episodes(rows: jax.Array, scores: Scores) -> jax.Array:
        targets = _take(batch.targets, rows)
        return objective.loss(_masked(scores, targets), targets)[0]

    if batch.targets.turn.shape == batch.packed.target_index.shape:
        return of_whole_episodes
    loss_and_grad = jax.value_and_grad(lambda scores: objective.loss(scores, batch.targets)[0])
    total, d_scores = loss_and_grad(score(arch, variables, batch))
    d_scores = batch.by_row(_masked(d_scores, batch.targets))

    def of_rows(rows: jax.Array, scores: Scores) -> jax.Array:
        def change(d_score: jax.Array, x: jax.Array) -> jax.Array:
            return jnp.take(d_score, rows, axis=0, fill_value=0) * (x - jax.lax.stop_gradient(x))

        changes = jax.tree.map(change, d_scores, scores)
        return jnp.asarray(total / batch.packed.num_trees + optax.tree.sum(changes))

    return of_rows


def _in_step(batch: UpdateBatch, weights: Any) -> UpdateBatch:
    """Devices gather shards together, so one with fewer micro-batches goes on with blank ones."""
    if not has_shards(weights):
        return batch
    most = jax.lax.pmax(batch.packed.num_trees, AXIS)
    return batch._replace(packed=batch.packed._replace(num_trees=most))


def _per_device(tree: Any) -> Any:
    # Where shard_map tracks what varies, it would sum a replicated input's gradient by itself.
    return jax.lax.pcast(tree, AXIS, to="varying")


def _take(targets: Targets, rows: jax.Array) -> Targets:
    """These rows' targets. A row past the last is empty."""
    taken: Targets = jax.tree.map(lambda x: jnp.take(x, rows, axis=0, fill_value=0), targets)
    return taken._replace(turn=jnp.take(targets.turn, rows, axis=0, fill_value=-1))


def _no_scores(batch: UpdateBatch, variables: Variables) -> Scores:
    zeros = jnp.zeros_like(batch.packed.target_index, jnp.float32)
    return Scores(zeros, zeros, zeros if VALUE_HEAD in variables else None)


def _masked(scores: Scores, targets: Targets) -> Scores:
    masked: Scores = jax.tree.map(lambda x: jnp.where(targets.mask, x, 0), scores)
    return masked


def _put(all_scores: Scores, rows: jax.Array, scores: Scores) -> Scores:
    merged: Scores = jax.tree.map(lambda old, new: old.at[rows].set(new), all_scores, scores)
    return merged


def _reduce(measurements: Measurements) -> Metrics:
    metrics = {}
    for name, (values, mask) in measurements.items():
        if name.endswith("_max"):
            metrics[name] = jax.lax.pmax(values.max(where=mask, initial=-jnp.inf), AXIS)
        elif name.endswith("_min"):
            metrics[name] = jax.lax.pmin(values.min(where=mask, initial=jnp.inf), AXIS)
        else:
            total, number = jax.lax.psum((values.sum(where=mask), mask.sum()), AXIS)
            metrics[name] = total / number
    return metrics
