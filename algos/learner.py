"""What the RL step needs of the model, and how a compiled step provides it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
from flax import struct

from turnax.algos import update
from turnax.algos.arrays import Array
from turnax.algos.batch import Rows
from turnax.algos.objectives import Objective
from turnax.algos.optimizers import Optimizer
from turnax.algos.packing.flat import FlatPacking, pack_flat
from turnax.algos.policy.sharding import AXIS
from turnax.algos.policy.transformer import Transformer, Variables
from turnax.algos.update import TrainState, UpdateBatch

RUNS = "runs"  # the name of the axis along which several runs are mapped

Field = Literal["logp", "value"]
Body = Callable[[Any, Any], tuple[Any, Any]]


class Learner(Protocol):
    """Runs the model on rows, which it packs and spreads over devices."""

    def score(
        self, variables: Variables, rows: Rows, temperature: Any = 1.0, *, field: Field = "logp"
    ) -> Array:
        """Returns the trained tokens' log-probs, or their values, shaped as `rows.tokens`."""

    def update(
        self,
        state: TrainState,
        rows: Rows,
        objective: Objective,
        optimizer: Optimizer,
        temperature: Any = 1.0,
    ) -> tuple[TrainState, dict[str, Any]]:
        """Takes one optimiser step."""

    def scan(self, body: Body, carry: Any, xs: Any, where: Array | None = None) -> tuple[Any, Any]:
        """Is `jax.lax.scan`, but passes over what `where` leaves out, whose results are NaN."""


class CompiledLearner(struct.PyTreeNode):
    """The learner inside a program in which every device along `AXIS` holds the whole batch."""

    model: Transformer = struct.field(pytree_node=False)
    packing: FlatPacking = struct.field(pytree_node=False)
    is_mapped: bool = struct.field(pytree_node=False, default=False)  # along `RUNS`

    def score(
        self, variables: Variables, rows: Rows, temperature: Any = 1.0, *, field: Field = "logp"
    ) -> jax.Array:
        batch = self._own_share(rows._replace(targets=rows.targets.for_scoring()), temperature)
        scores = getattr(update.score(self.model, variables, batch), field)
        return jnp.asarray(jax.lax.all_gather(scores, AXIS, tiled=True))

    def update(
        self,
        state: TrainState,
        rows: Rows,
        objective: Objective,
        optimizer: Optimizer,
        temperature: Any = 1.0,
    ) -> tuple[TrainState, dict[str, Any]]:
        batch = self._own_share(rows, temperature)
        state, metrics = update.update(self.model, state, batch, objective, optimizer)
        return state, {name: jnp.float32(value) for name, value in metrics.items()}

    def scan(self, body: Body, carry: Any, xs: Any, where: Array | None = None) -> tuple[Any, Any]:
        return (
            jax.lax.scan(body, carry, xs) if where is None else scan_where(body, carry, xs, where)
        )

    def _own_share(self, rows: Rows, temperature: Any) -> UpdateBatch:
        size = len(rows.tokens) // jax.lax.axis_size(AXIS)
        rows = rows._replace(needs_grad=jnp.asarray(rows.needs_grad))
        rows = rows.take(jax.lax.axis_index(AXIS) * size + jnp.arange(size))

        shape = size * rows.rows_per_episode, -1
        trained = rows.targets.mask & rows.needs_grad[:, None]
        packing = dataclasses.replace(self.packing, rows=min(self.packing.rows, shape[0]))
        packed = pack_flat(rows.tokens.reshape(shape), trained.reshape(shape), packing)
        if self.is_mapped:  # the runs then go through one loop over micro-batches
            packed = packed._replace(count=jax.lax.pmax(packed.count, RUNS))
        return UpdateBatch(rows.prefix, packed, rows.targets, temperature)


def scan_where(body: Body, carry: Any, xs: Any, where: Array) -> tuple[Any, Any]:
    """Scans only where the mask holds. Elsewhere floats come out as NaN, and the rest as 0."""
    body = jax.jit(body)  # so that it is traced once
    shapes = jax.eval_shape(body, carry, jax.tree.map(lambda x: x[0], xs))[1]

    def pass_over(carry: Any, _: Any) -> tuple[Any, Any]:
        return carry, jax.tree.map(_blank, shapes)

    def step(carry: Any, inputs: tuple[jax.Array, Any]) -> tuple[Any, Any]:
        is_needed, x = inputs
        result: tuple[Any, Any] = jax.lax.cond(is_needed, body, pass_over, carry, x)
        return result

    return jax.lax.scan(step, carry, (where, xs))


def _blank(like: jax.ShapeDtypeStruct) -> jax.Array:
    full = functools.partial(jnp.full, like.shape, dtype=like.dtype)
    return full(jnp.nan) if jnp.issubdtype(like.dtype, jnp.floating) else full(0)
