"""The one update that every stage and algorithm uses.

`gradient` and `score` see one device's share of a batch, and name the axis `AXIS` that joins the
shares. They run under `jax.pmap`, or under `jax.shard_map` if the weights are sharded.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from turnax.algos.logprobs import Scores, micro_batch_scores
from turnax.algos.objectives import Measurements, Objective, Targets
from turnax.algos.optimizers import Optimizer, was_skipped
from turnax.algos.packing.packed import Packed
from turnax.algos.policy.block import Caches
from turnax.algos.policy.details import ROUTES, TOP_IDS, Details
from turnax.algos.policy.rounding import rounded_copies
from turnax.algos.policy.sharding import AXIS
from turnax.algos.policy.transformer import Transformer, Variables
from turnax.algos.policy.value_head import VALUE_HEAD
from turnax.algos.reductions import safe_ratio

Metrics = dict[str, jax.Array]

_WHOLE = PartitionSpec()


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


class UpdateBatch(NamedTuple):
    prefix: jax.Array  # [P] tokens
    packed: Packed  # may leave out rows whose gradient is zero
    targets: Targets  # of all episodes, each with its rows end to end
    temperature: jax.Array  # []
    stop_ids: jax.Array | None = None  # if given, `score` counts these tokens as one

    def by_row(self, tree: Any) -> Any:
        return _reshaped(tree, self.packed.target_index.shape)

    def by_episode(self, tree: Any) -> Any:
        return _reshaped(tree, self.targets.turn.shape)

    @property
    def details(self) -> Details:
        """Returns what the sampler reported, by row. Only trained tokens keep their rivals."""
        details = dict(self.targets.details or {})
        if TOP_IDS in details:
            details[TOP_IDS] = jnp.where(self.targets.mask[..., None], details[TOP_IDS], -1)
        return dict(self.by_row(details))


def update(
    model: Transformer,
    state: TrainState,
    batch: UpdateBatch,
    objective: Objective,
    optimizer: Optimizer,
) -> tuple[TrainState, Metrics]:
    """Takes one optimiser step, on weights that every device holds whole."""
    grads, metrics = gradient(model, state, batch, objective)
    return apply_gradient(state, grads, metrics, optimizer)


def apply_gradient(
    state: TrainState, grads: Variables, metrics: Metrics, optimizer: Optimizer
) -> tuple[TrainState, Metrics]:
    """Steps the optimiser. It names no device, so it also works on sharded arrays under `jit`."""
    changes, opt_state = optimizer.transformation().update(
        grads, state.opt_state, state.trained, value=metrics["loss"]
    )
    # A finite gradient can still give a change that is not, as with Adam's `eps` at 0.
    is_finite = jnp.isfinite(optax.tree.norm(changes))
    changed = optax.apply_updates(state.trained, changes)
    trained: Any = optax.tree.where(is_finite, changed, state.trained)
    skipped = was_skipped(opt_state) | ~is_finite
    metrics = metrics | {"grad_norm": optax.tree.norm(grads), "skipped": skipped}
    return TrainState(trained, state.frozen, opt_state), metrics


def gradient(
    model: Transformer,
    state: TrainState,
    batch: UpdateBatch,
    objective: Objective,
    specs: Any = _WHOLE,
) -> tuple[Variables, Metrics]:
    """Computes the whole batch's gradient, however it is cut into devices and micro-batches.

    `specs` says how the trained weights are sharded, and their gradient is sharded alike.
    """
    chex.assert_tree_shape_prefix(batch.targets, batch.targets.turn.shape)
    details = batch.details
    trained, frozen = _per_device((state.trained, state.frozen))
    frozen = frozen | rounded_copies(frozen | trained, model.compute)
    no_scores = _no_scores(batch, trained)
    _, own_count = objective.loss(batch.by_episode(no_scores), batch.targets)
    count = jax.lax.psum(own_count, AXIS)
    total_of = _share_of_total(model, frozen | trained, batch, objective)

    # The prefix runs once. Micro-batches add up the gradient of its cache, and that sum goes back
    # through it once.
    def encode_prefix(trained: Variables) -> Caches | None:
        return model.bind(frozen | trained).encode_prefix(batch.prefix)

    prefix, through_prefix = jax.vjp(encode_prefix, trained)

    def part_of_loss(index: jax.Array, trained: Variables, prefix: Caches | None) -> Any:
        rows, scores = micro_batch_scores(
            model,
            frozen | trained,
            prefix,
            batch.packed,
            index,
            batch.temperature,
            details,
            objective.trains_entropy,
        )
        return safe_ratio(total_of(rows, scores), count), (rows, scores)

    grads, d_prefix = jax.tree.map(jax.new_ref, optax.tree.zeros_like((trained, prefix)))

    def accumulate(index: jax.Array, carry: tuple[jax.Array, Scores]) -> tuple[jax.Array, Scores]:
        loss, all_scores = carry
        of_micro_batch = functools.partial(part_of_loss, index)
        part, backward, (rows, scores) = jax.vjp(of_micro_batch, trained, prefix, has_aux=True)
        _add_gradients(backward, jnp.ones_like(part), into=(grads, d_prefix))
        return loss + part, _put(all_scores, rows, scores)

    start = _per_device(jnp.zeros(())), no_scores
    loss, scores = jax.lax.fori_loop(0, batch.packed.count, accumulate, start)
    _add_gradients(through_prefix, jax.tree.map(jax.freeze, d_prefix), into=(grads,))
    grads = _sum_over_devices(jax.tree.map(jax.freeze, grads), specs)
    return grads, {"loss": jax.lax.psum(loss, AXIS)} | _measure(objective, batch, scores)


def score(model: Transformer, variables: Variables, batch: UpdateBatch) -> Scores:
    """Computes the scores of the batch's trained tokens, with no gradient, and 0 elsewhere."""
    variables = variables | rounded_copies(variables, model.compute)
    prefix = model.bind(variables).encode_prefix(batch.prefix)
    details = batch.details

    def add(index: jax.Array, all_scores: Scores) -> Scores:
        rows, scores = micro_batch_scores(
            model,
            variables,
            prefix,
            batch.packed,
            index,
            batch.temperature,
            details,
            False,
            batch.stop_ids,
        )
        return _put(all_scores, rows, scores)

    scores = jax.lax.fori_loop(0, batch.packed.count, add, _no_scores(batch, variables))
    return _masked(batch.by_episode(scores), batch.targets)


def pad_micro_batches(batch: UpdateBatch) -> UpdateBatch:
    """Gives every device as many micro-batches as the busiest, since they gather shards as one."""
    most = jax.lax.pmax(batch.packed.count, AXIS)
    return batch._replace(packed=batch.packed._replace(count=most))


def _share_of_total(
    model: Transformer, variables: Variables, batch: UpdateBatch, objective: Objective
) -> Callable[[jax.Array, Scores], jax.Array]:
    """A micro-batch's share of the loss's total, from which rows it holds and their scores.

    The rows of a split episode may be in several micro-batches, and a loss such as GSPO's reads
    them all. So a forward pass comes first, and each row gets its part of the loss's gradient.
    """
    targets_by_row = batch.by_row(batch.targets)

    def of_own_tokens(rows: jax.Array, scores: Scores) -> jax.Array:
        targets = _take(targets_by_row, rows)
        return objective.loss(_masked(scores, targets), targets)[0]

    if objective.sums_over_tokens or batch.targets.turn.shape == targets_by_row.turn.shape:
        return of_own_tokens
    loss_and_grad = jax.value_and_grad(lambda scores: objective.loss(scores, batch.targets)[0])
    total, d_scores = loss_and_grad(score(model, variables, batch))
    d_scores = batch.by_row(_masked(d_scores, batch.targets))

    def of_rows(rows: jax.Array, scores: Scores) -> jax.Array:
        def change(d_score: jax.Array, x: jax.Array) -> jax.Array:
            return jnp.take(d_score, rows, axis=0, fill_value=0) * (x - jax.lax.stop_gradient(x))

        changes = jax.tree.map(change, d_scores, scores)
        return jnp.asarray(total / batch.packed.count + optax.tree.sum(changes))

    return of_rows


def _measure(objective: Objective, batch: UpdateBatch, scores: Scores) -> Metrics:
    """Computes the metrics of the rows that were packed, since the others have no scores."""
    is_packed = jnp.zeros_like(scores.logp, bool).at[batch.packed.micro_batches.rows].set(True)
    turn = jnp.where(batch.by_episode(is_packed), batch.targets.turn, -1)
    targets = batch.targets._replace(turn=turn)
    scores = batch.by_episode(scores)
    measured = objective.measure(_masked(scores, targets), targets)
    if scores.rerouted is not None:
        measured["rerouted_frac"] = scores.rerouted, targets.mask
    return _reduce(measured | {"entropy": (scores.entropy, targets.mask)})


def _add_gradients(backward: Any, cotangent: Any, into: tuple[Any, ...]) -> None:
    """Runs a `jax.vjp` backwards, and adds to each input's references in place, layer by layer."""
    backward.with_refs(*into)(cotangent)


def _sum_over_devices(grads: Variables, specs: Any) -> Variables:
    def total(spec: PartitionSpec, grad: Any) -> Any:
        is_shard = AXIS in spec  # whose gradient was summed as it was scattered
        return grad if is_shard else jax.lax.psum(grad, AXIS)

    return dict(jax.tree.map(total, specs, grads))


def _per_device(tree: Any) -> Any:
    # Where shard_map tracks what varies, it would sum a replicated input's gradient by itself.
    return jax.lax.pcast(tree, AXIS, to="varying")


def _take(targets: Targets, rows: jax.Array) -> Targets:
    """These rows' targets. A row past the last is empty."""
    taken: Targets = jax.tree.map(lambda x: jnp.take(x, rows, axis=0, fill_value=0), targets)
    return taken._replace(turn=jnp.take(targets.turn, rows, axis=0, fill_value=-1))


def _no_scores(batch: UpdateBatch, variables: Variables) -> Scores:
    zeros = jnp.zeros_like(batch.packed.target_index, jnp.float32)
    top_ids = batch.details.get(TOP_IDS)
    return Scores(
        logp=zeros,
        entropy=zeros,
        value=zeros if VALUE_HEAD in variables else None,
        top_logp=None if top_ids is None else jnp.zeros_like(top_ids, jnp.float32),
        rerouted=zeros if ROUTES in batch.details else None,
    )


def _reshaped(tree: Any, shape: tuple[int, ...]) -> Any:
    """Gives the first two axes of each array this shape."""
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[2:]), tree)


def _masked(scores: Scores, targets: Targets) -> Scores:
    def mask(x: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(targets.mask, range(2, x.ndim)), x, 0)

    masked: Scores = jax.tree.map(mask, scores)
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
