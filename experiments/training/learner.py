"""Runs the pure update on rows in host memory: under `jax.pmap`, or sharded under `shard_map`."""

import functools
import operator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from turnax.algos import update
from turnax.algos.arrays import Array
from turnax.algos.batch import Rows
from turnax.algos.learner import Body
from turnax.algos.objectives import Objective
from turnax.algos.optimizers import Optimizer
from turnax.algos.policy.sharding import AXIS
from turnax.algos.policy.transformer import Transformer, Variables
from turnax.algos.update import TrainState, UpdateBatch
from turnax.experiments.core.devices import Devices, mesh, on_all_hosts
from turnax.experiments.core.placement import SPLIT, WHOLE, cached_by_specs, is_sharded
from turnax.experiments.inference.scoring import Scorer, own_share


class HostLearner(Scorer):
    def scan(self, body: Body, carry: Any, xs: Any, where: Array | None = None) -> tuple[Any, Any]:
        """Is `jax.lax.scan` as a Python loop. What `where` leaves out has results of NaN."""
        results = {}
        length = len(jax.tree.leaves(xs)[0])
        for i in range(length) if where is None else np.flatnonzero(where).tolist():
            carry, results[i] = body(carry, jax.tree.map(operator.itemgetter(i), xs))
        blank = jax.tree.map(lambda x: x * np.nan, next(iter(results.values())))
        in_order = (results.get(i, blank) for i in range(length))
        return carry, jax.tree.map(lambda *x: np.stack(x), *in_order)

    def update(
        self,
        state: TrainState,
        rows: Rows,
        objective: Objective,
        optimizer: Optimizer,
        temperature: float = 1.0,
    ) -> tuple[TrainState, dict[str, float]]:
        """Takes one optimiser step. It reuses the memory of `state`, less the frozen weights."""
        program, arguments = self.program(state, rows, objective, optimizer, temperature)
        changed, metrics = program(*arguments)
        figures = {name: float(value) for name, value in jax.device_get(metrics).items()}
        return changed._replace(frozen=state.frozen), figures

    def lowered(
        self, state: TrainState, rows: Rows, objective: Objective, optimizer: Optimizer
    ) -> Any:
        """Lowers the update of a state that may be only shapes, without using the devices."""
        batch = self.batch(rows, 1.0, objective.rows_per_example)
        return self._program(state).lower(*_arguments(state, batch, objective, optimizer))

    def program(
        self,
        state: TrainState,
        rows: Rows,
        objective: Objective,
        optimizer: Optimizer,
        temperature: float = 1.0,
    ) -> tuple[Any, tuple[Any, ...]]:
        """Returns the compiled update and its arguments. The state may be only shapes.

        The frozen weights go apart, and are neither donated nor returned, so whoever else holds
        them can go on.
        """
        batch = self.batch(rows, temperature, objective.rows_per_example)
        if is_sharded(state):
            batch = self.over_all_hosts(batch)
        return self._program(state), _arguments(state, batch, objective, optimizer)

    def _program(self, state: TrainState) -> Any:
        if is_sharded(state):
            return _sharded_update(state, self.model, self.devices)
        return _replicated_update(self.model, self.devices)


def _arguments(state: TrainState, *others: Any) -> tuple[Any, ...]:
    return state._replace(frozen={}), state.frozen, *others


@functools.cache
def _replicated_update(model: Transformer, devices: Devices) -> Any:
    def step(
        state: TrainState,
        frozen: Variables,
        batch: UpdateBatch,
        objective: Objective,
        optimizer: Optimizer,
    ) -> tuple[TrainState, update.Metrics]:
        state = state._replace(frozen=frozen)
        state, metrics = update.update(model, state, batch, objective, optimizer)
        return state._replace(frozen={}), metrics

    return jax.pmap(
        step,
        AXIS,
        in_axes=(None, None, 0, None, None),
        out_axes=None,
        donate_argnums=0,
        devices=on_all_hosts(devices),
    )


@cached_by_specs
def _sharded_update(specs: TrainState, model: Transformer, devices: Devices) -> Any:
    """Only the gradient is mapped over devices. The optimiser sees whole arrays, as Muon must."""
    over = mesh(on_all_hosts(devices))

    @jax.shard_map(
        mesh=over,
        in_specs=(specs._replace(opt_state=None), SPLIT, WHOLE),
        out_specs=(specs.trained, WHOLE),
        check_vma=False,
    )
    def gradient(state: TrainState, batch: UpdateBatch, objective: Objective) -> Any:
        return update.gradient(model, state, own_share(batch), objective, specs.trained)

    def step(
        state: TrainState,
        frozen: Variables,
        batch: UpdateBatch,
        objective: Objective,
        optimizer: Optimizer,
    ) -> tuple[TrainState, update.Metrics]:
        grads, metrics = gradient(TrainState(state.trained, frozen, None), batch, objective)
        return update.apply_gradient(state, grads, metrics, optimizer)

    out_specs = specs._replace(frozen={}), WHOLE
    out_shardings = jax.tree.map(functools.partial(NamedSharding, over), out_specs)
    return jax.jit(step, donate_argnums=0, out_shardings=out_shardings)
