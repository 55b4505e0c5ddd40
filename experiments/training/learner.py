"""Runs the pure update under `jax.pmap`, on rows in host memory."""

import functools
from typing import Any

import jax

from turnax.algos import update
from turnax.algos.objectives import Objective
from turnax.algos.policy.architecture import Architecture
from turnax.algos.update import AXIS, Optimizer, TrainState
from turnax.experiments.core.devices import Devices, on_all_hosts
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
        """One optimiser step. It reuses the memory of `state`, which cannot be read again."""
        batch = self.batch(rows, temperature, objective.rows_per_example)
        state, metrics = _pmapped(self.arch, self.devices)(state, batch, objective, optimizer)
        return state, {name: float(value) for name, value in jax.device_get(metrics).items()}


@functools.cache
def _pmapped(arch: Architecture, devices: Devices) -> Any:
    return jax.pmap(
        functools.partial(update.update, arch),
        AXIS,
        in_axes=(None, 0, None, None),
        out_axes=None,
        donate_argnums=0,
        devices=on_all_hosts(devices),
    )
