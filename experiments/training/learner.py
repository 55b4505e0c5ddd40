"""Runs the pure update under `jax.pmap`, on rows in host memory."""

from typing import Any

import jax

from turnax.algos import update
from turnax.algos.objectives import Objective
from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.sharding import AXIS
from turnax.algos.update import Optimizer, TrainState
from turnax.experiments.core.devices import Devices, on_all_hosts
from turnax.experiments.core.placement import for_each_placement
from turnax.experiments.inference.scoring import Rows, Scorer


class Learner(Scorer):
    def update(
        self,
        state: TrainState,
        rows: Rows,
        objective: Objective,
        optimizer: Optimizer,
        temperature: float = 1.0,
    ) -> tuple[TrainState, dict[str, float]]:
        """One optimiser step. It reuses the memory of `state`, less the frozen weights."""
        batch = self.batch(rows, temperature, objective.rows_per_example)
        program, arguments = self._program(state, batch, objective, optimizer)
        leaves, metrics = program(*arguments)
        trained, opt_state = jax.tree.unflatten(jax.tree.structure(arguments[0]), leaves)
        figures = {name: float(value) for name, value in jax.device_get(metrics).items()}
        return TrainState(trained, state.frozen, opt_state), figures

    def lower(self, state: TrainState, rows: Rows, objective: Objective) -> Any:
        """The program of `update`, for a state that may be only shapes."""
        batch = self.batch(rows, 1.0, objective.rows_per_example)
        program, arguments = self._program(state, batch, objective, Optimizer(0.0))
        return program.lower(*arguments)

    def _program(self, state: TrainState, *rest: Any) -> tuple[Any, tuple[Any, ...]]:
        arguments = (state.trained, state.opt_state), state.frozen, *rest
        return _pmapped(state, self.arch, self.devices), arguments


@for_each_placement
def _pmapped(axes: TrainState, arch: Architecture, devices: Devices) -> Any:
    # The frozen weights are neither donated nor returned, so whoever else holds them can go on.
    def run(changing: tuple[Any, Any], frozen: Any, *rest: Any) -> Any:
        state, metrics = update.update(arch, TrainState(changing[0], frozen, changing[1]), *rest)
        return tuple(jax.tree.leaves((state.trained, state.opt_state))), metrics

    changing = axes.trained, axes.opt_state
    # Flat, since on several hosts `pmap` must be able to hash them.
    out_axes = tuple(jax.tree.leaves(changing, is_leaf=lambda axis: axis is None))
    return jax.pmap(
        run,
        AXIS,
        in_axes=(changing, axes.frozen, 0, None, None),
        out_axes=(out_axes, None),
        donate_argnums=0,
        devices=on_all_hosts(devices),
    )
