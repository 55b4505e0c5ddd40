"""The log-probs of given tokens: spreads rows over devices, packs them, and runs the model."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from turnax.algos.objectives import Targets
from turnax.algos.packing import Packing, pack, power_of_two
from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.transformer import Variables
from turnax.algos.update import AXIS, Batch, score
from turnax.experiments.core import hosts
from turnax.experiments.core.devices import Devices, on_all_hosts


class Rows(NamedTuple):
    """Contexts, and which of their tokens to score or to train on."""

    prefix: np.ndarray  # [P]
    tokens: np.ndarray  # [episodes, split × T]
    targets: Targets
    needed: np.ndarray  # [episodes] false where the gradient is known to be zero; it still counts
    split: int = 1  # rows in each episode, end to end

    def take(self, index: np.ndarray) -> "Rows":
        tokens, targets, needed = jax.tree.map(lambda x: x[index], self[1:-1])
        return self._replace(tokens=tokens, targets=targets, needed=needed)


def trained_rows(prefix: np.ndarray, tokens: np.ndarray, turn: Any, **targets: Any) -> Rows:
    return Rows(prefix, tokens, Targets(turn, **targets), np.ones(len(tokens), bool))


class Scorer:
    def __init__(self, arch: Architecture, devices: Devices, micro_batch_tokens: int) -> None:
        self.arch, self.devices, self._micro_batch_tokens = arch, devices, micro_batch_tokens
        self.num_devices = len(on_all_hosts(devices))
        self._block = 32 if arch.is_small else 64  # tokens that attend as one block

    def score(
        self, variables: Variables, rows: Rows, temperature: float = 1.0, together: int = 1
    ) -> np.ndarray:
        """The log-probs of the trained tokens, in the shape of `rows.tokens`."""
        bare = rows._replace(targets=Targets(rows.targets.turn))
        logp = _pmapped(self.arch, self.devices)(variables, self.batch(bare, temperature, together))
        return np.concatenate(hosts.gather(np.asarray(logp))).reshape(rows.tokens.shape)

    def batch(self, rows: Rows, temperature: float, together: int = 1) -> Batch:
        """A first axis of this host's devices, each with a run of neighbouring episodes."""
        shape = self.num_devices, -1, rows.tokens.shape[1] // rows.split
        tokens = rows.tokens.reshape(shape)
        trained = (np.asarray(rows.targets.mask) & rows.needed[:, None]).reshape(shape)
        nodes = max(self._micro_batch_tokens, together * shape[-1])
        # Most rows of split episodes are empty. Rounding their count up keeps compilations few.
        filled = max(int(trained.any(-1).sum(-1).max()), len(rows.tokens) // self.num_devices)
        most = power_of_two(filled) if rows.split > 1 else None
        packing = Packing(-(-nodes // self._block) * self._block, self._block, together, most)
        shares, episodes = [], np.split(np.arange(len(rows.tokens)), self.num_devices)
        for i in range(self.num_devices)[hosts.local_slice(self.num_devices)]:
            packed, targets = pack(tokens[i], trained[i], packing), rows.take(episodes[i]).targets
            shares.append(Batch(rows.prefix, packed, targets, np.float32(temperature)))  # type: ignore[arg-type]
        batch: Batch = jax.tree.map(lambda *x: np.stack(x), *shares)
        return batch


@functools.cache
def _pmapped(arch: Architecture, devices: Devices) -> Any:
    run = functools.partial(score, arch)
    return jax.pmap(run, AXIS, in_axes=(None, 0), devices=on_all_hosts(devices))
