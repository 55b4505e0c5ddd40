"""Runs the pure update on rows in host memory: spreads them over devices, packs them, pmaps."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from turnax.algos import update
from turnax.algos.objectives import Objective, Targets
from turnax.algos.packing import Packing, pack
from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Host
from turnax.algos.update import AXIS, Batch, Optimizer, TrainState
from turnax.experiments import hosts
from turnax.experiments.devices import Devices, on_all_hosts


class Rows(NamedTuple):
    """What an update trains on."""

    prefix: Host  # [P]
    tokens: Host  # [rows, T]
    targets: Targets
    needed: Host  # [rows] false where a row's gradient is known to be zero; it still counts

    def take(self, index: Host) -> "Rows":
        return Rows(self.prefix, *jax.tree.map(lambda x: x[index], self[1:]))


def trained_rows(prefix: Host, tokens: Host, turn: Any, **targets: Any) -> Rows:
    return Rows(prefix, tokens, Targets(turn, **targets), np.ones(len(tokens), bool))


class Learner:
    def __init__(self, arch: Architecture, devices: Devices, micro_batch_tokens: int) -> None:
        self.devices, self._micro_batch_tokens = devices, micro_batch_tokens
        self._block = 32 if arch.is_small else 64  # tokens that attend as one block
        self.shares = len(on_all_hosts(devices))
        self._update, self._score = _pmapped(arch, on_all_hosts(devices))

    def update(
        self,
        state: TrainState,
        rows: Rows,
        objective: Objective,
        optimizer: Optimizer,
        temperature: float = 1.0,
    ) -> tuple[TrainState, dict[str, float]]:
        """One optimiser step. It reuses the memory of `state`, which cannot be read again."""
        batch = self.batch(rows, temperature, objective.rows_together)
        state, metrics = self._update(state, batch, objective, optimizer)
        return state, {name: float(value) for name, value in jax.device_get(metrics).items()}

    def score(
        self, variables: Variables, rows: Rows, temperature: float = 1.0, together: int = 1
    ) -> Host:
        """The log-probs of the trained tokens, `[rows, T]`."""
        bare = rows._replace(targets=Targets(rows.targets.turn))
        logp = self._score(variables, self.batch(bare, temperature, together))
        return np.concatenate(hosts.gather(np.asarray(logp))).reshape(rows.tokens.shape)

    def batch(self, rows: Rows, temperature: float, together: int = 1) -> Batch:
        """A first axis of this host's devices, each with a run of neighbouring rows."""
        tokens = max(self._micro_batch_tokens, together * rows.tokens.shape[1])
        packing = Packing(-(-tokens // self._block) * self._block, self._block, together)
        shares = []
        for index in np.split(np.arange(len(rows.tokens)), self.shares)[
            hosts.own_share(self.shares)
        ]:
            share = rows.take(index)
            packed = pack(
                share.tokens, np.asarray(share.targets.mask) & share.needed[:, None], packing
            )
            shares.append(Batch(rows.prefix, packed, share.targets, np.float32(temperature)))  # type: ignore[arg-type]
        batch: Batch = jax.tree.map(lambda *x: np.stack(x), *shares)
        return batch


@functools.cache
def _pmapped(arch: Architecture, devices: Devices) -> tuple[Callable[..., Any], Callable[..., Any]]:
    on_devices = functools.partial(jax.pmap, axis_name=AXIS, devices=devices)
    return (
        on_devices(
            functools.partial(update.update, arch),
            in_axes=(None, 0, None, None),
            out_axes=None,
            donate_argnums=0,
        ),
        on_devices(functools.partial(update.score, arch), in_axes=(None, 0)),
    )
