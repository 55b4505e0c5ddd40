"""The log-probs of given tokens: spreads rows over devices, packs them, and runs the model."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from turnax.algos.batch import Rows
from turnax.algos.learner import Field
from turnax.algos.policy.sharding import AXIS
from turnax.algos.policy.transformer import Transformer, Variables
from turnax.algos.update import UpdateBatch, pad_micro_batches, score
from turnax.experiments.core import hosts
from turnax.experiments.core.devices import Devices, mesh, on_all_hosts
from turnax.experiments.core.placement import SPLIT, WHOLE, cached_by_specs, is_sharded
from turnax.experiments.inference.packers import (
    Layout,
    Packer,
    Packing,
    choose_packing,
    flat_packer,
    tree_packer,
)
from turnax.experiments.models.memory import tokens_that_fit


class Scorer:
    def __init__(
        self,
        model: Transformer,
        devices: Devices,
        micro_batch_tokens: int | None,
        packing: Packing | None = None,
    ) -> None:
        """Without a `packing`, each batch gets the one that suits it."""
        self.packing = packing
        self.model = model
        self.devices = devices
        self.micro_batch_tokens = micro_batch_tokens or tokens_that_fit(model)
        self.num_devices = len(on_all_hosts(devices))

    def score(
        self,
        variables: Variables,
        rows: Rows,
        temperature: float = 1.0,
        *,
        rows_per_example: int = 1,
        field: Field = "logp",
        stop_ids: Collection[int] = (),
    ) -> np.ndarray:
        """Returns the log-probs of the trained tokens, or their values, shaped as `rows.tokens`.

        A token among `stop_ids` gets the log of the total probability of them all.
        """
        batch = self.batch(
            rows._replace(targets=rows.targets.for_scoring()), temperature, rows_per_example
        )
        if stop_ids:
            on_each_device: Any = np.array([sorted(stop_ids)] * len(batch.prefix), np.int32)
            batch = batch._replace(stop_ids=on_each_device)
        if is_sharded(variables):
            program = _sharded(variables, self.model, self.devices, field)
            scores = np.asarray(program(variables, self.over_all_hosts(batch)))
        else:
            own = _pmapped(self.model, self.devices, field)(variables, batch)
            scores = np.concatenate(hosts.gather(np.asarray(own)))
        return scores.reshape(rows.tokens.shape)

    def batch(self, rows: Rows, temperature: float, rows_per_example: int = 1) -> UpdateBatch:
        """Packs a run of neighbouring episodes for each of this host's devices, on a first axis."""
        shape = self.num_devices, -1, rows.tokens.shape[1] // rows.rows_per_episode
        tokens = rows.tokens.reshape(shape)
        trained = (np.asarray(rows.targets.mask) & rows.needs_grad[:, None]).reshape(shape)
        if trained[..., 0].any():
            raise ValueError("a row's first token has no context here and cannot be trained")
        layout = Layout(tokens, trained, rows_per_example, rows.rows_per_episode, rows.most_trained)
        pack = self._packer(layout)

        episodes = np.split(np.arange(len(rows.tokens)), self.num_devices)
        shares = []
        for i in range(self.num_devices)[hosts.local_slice(self.num_devices)]:
            packed = pack(tokens[i], trained[i])
            targets = rows.take(episodes[i]).targets
            shares.append(UpdateBatch(rows.prefix, packed, targets, np.float32(temperature)))  # type: ignore[arg-type]
        batch: UpdateBatch = jax.tree.map(lambda *x: np.stack(x), *shares)
        return batch

    def over_all_hosts(self, batch: UpdateBatch) -> UpdateBatch:
        """Joins every host's shares into arrays that `jax.shard_map` can take."""
        sharding = NamedSharding(mesh(on_all_hosts(self.devices)), SPLIT)
        join = functools.partial(jax.make_array_from_process_local_data, sharding)
        joined: UpdateBatch = jax.tree.map(join, batch)
        return joined

    def _packer(self, layout: Layout) -> Packer:
        if (self.packing or choose_packing(self.model.arch, layout)) == "flat":
            return flat_packer(layout, self.micro_batch_tokens)
        return tree_packer(self.model.arch, layout, self.micro_batch_tokens)


def own_share(batch: UpdateBatch) -> UpdateBatch:
    """Takes away the axis of devices, which `jax.shard_map` leaves on and `jax.pmap` does not."""
    return pad_micro_batches(jax.tree.map(lambda x: x[0], batch))


@functools.cache
def _pmapped(model: Transformer, devices: Devices, field: str) -> Any:
    def run(variables: Variables, batch: UpdateBatch) -> Any:
        return getattr(score(model, variables, batch), field)

    return jax.pmap(run, AXIS, in_axes=(None, 0), devices=on_all_hosts(devices))


@cached_by_specs
def _sharded(specs: Any, model: Transformer, devices: Devices, field: str) -> Any:
    def run(variables: Variables, batch: UpdateBatch) -> Any:
        return getattr(score(model, variables, own_share(batch)), field)

    over = mesh(on_all_hosts(devices))
    in_specs = specs, SPLIT
    mapped = jax.shard_map(run, mesh=over, in_specs=in_specs, out_specs=SPLIT, check_vma=False)
    return jax.jit(mapped, out_shardings=NamedSharding(over, WHOLE))
