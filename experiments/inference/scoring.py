"""The log-probs of given tokens: spreads rows over devices, packs them, and runs the model."""

from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from turnax.algos.objectives import Targets
from turnax.algos.packing import Packing, pack, power_of_two
from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.sharding import AXIS
from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Trajectory
from turnax.algos.update import UpdateBatch, score
from turnax.experiments.core import hosts
from turnax.experiments.core.devices import Devices, on_all_hosts
from turnax.experiments.core.placement import for_each_placement
from turnax.experiments.models.memory import tokens_that_fit


class Rows(NamedTuple):
    """Contexts, and which of their tokens to score or to train on."""

    prefix: np.ndarray  # [P]
    tokens: np.ndarray  # [episodes, rows_per_episode × T]
    targets: Targets
    needs_grad: np.ndarray  # [episodes] false where the gradient is zero, though the episode counts
    rows_per_episode: int = 1  # which lie end to end

    def take(self, index: np.ndarray) -> "Rows":
        tokens, targets, needs_grad = jax.tree.map(lambda x: x[index], self[1:-1])
        return self._replace(tokens=tokens, targets=targets, needs_grad=needs_grad)


def trained_rows(prefix: np.ndarray, tokens: np.ndarray, turn: Any, **targets: Any) -> Rows:
    return Rows(prefix, tokens, Targets(turn, **targets), np.ones(len(tokens), bool))


def rows_of(episodes: Trajectory, **targets: Any) -> Rows:
    """The sampled tokens of the episodes that were not lost."""
    turn = np.where(episodes.valid[:, None], episodes.turn, -1)
    rows = trained_rows(episodes.prefix, episodes.tokens, turn, **targets)
    return rows._replace(rows_per_episode=episodes.length.shape[1])


class Scorer:
    def __init__(
        self, arch: Architecture, devices: Devices, micro_batch_tokens: int | None
    ) -> None:
        self.arch, self.devices = arch, devices
        self.micro_batch_tokens = micro_batch_tokens or tokens_that_fit(arch)
        self.num_devices = len(on_all_hosts(devices))
        self._block = 32 if arch.is_small else 64  # tokens that attend as one block

    def score(
        self,
        variables: Variables,
        rows: Rows,
        temperature: float = 1.0,
        rows_per_example: int = 1,
        field: Literal["logp", "value"] = "logp",
        stop_ids: Collection[int] = (),
    ) -> np.ndarray:
        """Returns the log-probs of the trained tokens, or their values, shaped as `rows.tokens`.

        A token among `stop_ids` gets the log of the total probability of them all.
        """
        batch = self.batch(
            rows._replace(targets=Targets(rows.targets.turn)), temperature, rows_per_example
        )
        if stop_ids:
            on_each_device: Any = np.array([sorted(stop_ids)] * len(batch.prefix), np.int32)
            batch = batch._replace(stop_ids=on_each_device)
        scores = _pmapped(variables, self.arch, self.devices, field)(variables, batch)
        return np.concatenate(hosts.gather(np.asarray(scores))).reshape(rows.tokens.shape)

    def batch(self, rows: Rows, temperature: float, rows_per_example: int = 1) -> UpdateBatch:
        """A first axis of this host's devices, each with a run of neighbouring episodes."""
        shape = self.num_devices, -1, rows.tokens.shape[1] // rows.rows_per_episode
        tokens = rows.tokens.reshape(shape)
        trained = (np.asarray(rows.targets.mask) & rows.needs_grad[:, None]).reshape(shape)
        nodes = max(self.micro_batch_tokens, rows_per_example * shape[-1])
        # Most rows of split episodes are empty. Rounding their count up keeps compilations few.
        filled = max(int(trained.any(-1).sum(-1).max()), len(rows.tokens) // self.num_devices)
        most = power_of_two(filled) if rows.rows_per_episode > 1 else None
        packing = Packing(
            -(-nodes // self._block) * self._block, self._block, rows_per_example, most
        )
        shares, episodes = [], np.split(np.arange(len(rows.tokens)), self.num_devices)
        for i in range(self.num_devices)[hosts.local_slice(self.num_devices)]:
            packed, targets = pack(tokens[i], trained[i], packing), rows.take(episodes[i]).targets
            shares.append(UpdateBatch(rows.prefix, packed, targets, np.float32(temperature)))  # type: ignore[arg-type]
        batch: UpdateBatch = jax.tree.map(lambda *x: np.stack(x), *shares)
        return batch


@for_each_placement
def _pmapped(axes: Any, arch: Architecture, devices: Devices, field: str) -> Any:
    def run(variables: Variables, batch: UpdateBatch) -> Any:
        return getattr(score(arch, variables, batch), field)

    return jax.pmap(run, AXIS, in_axes=(axes, 0), devices=on_all_hosts(devices))
