"""What `turnax selftest` checks. Each gives its measured errors, and the most that each may be."""

import dataclasses
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax

from turnax.algos.batch import Batch, trained_rows
from turnax.algos.policy.attention import AttentionSpec
from turnax.algos.policy.compute import Precision
from turnax.algos.policy.dense_attention import attend_dense
from turnax.algos.policy.pooled_attention import attend_pooled
from turnax.algos.policy.transformer import Variables
from turnax.algos.policy.tree_attention import attend_tree
from turnax.experiments.config.loading import load_config
from turnax.experiments.core.devices import Devices
from turnax.experiments.core.placement import on_host, place
from turnax.experiments.inference.packers import Packing
from turnax.experiments.models.compute import attention_error, preferred_compute
from turnax.experiments.rollout.request import RolloutRequest
from turnax.experiments.studies.benchmark import synthetic
from turnax.experiments.studies.benchmark.workloads import Workload
from turnax.experiments.training.rl.trainer import Trainer
from turnax.experiments.training.run import train

# Small, with the head size, the grouped heads and the shared prompt of a real model.
_LLAMA = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}
_WORKLOAD = Workload(
    model=_LLAMA | {"num_attention_heads": 4, "num_key_value_heads": 2},
    tasks=2,
    group_size=4,
    system=150,
    prompt=12,
    turns=3,
    turn_tokens=6,
    reply=9,
    micro_batch_tokens=128,
)
_PRECISIONS: tuple[Precision, ...] = "float32", "bfloat16"
_SHORT_RUN = (
    "steps=8 checkpoint_every=4 keep_checkpoints=true sft.steps=60 sft.episodes=128 "
    "eval.tasks=64 eval.pass_k=0"
)


class Error(NamedTuple):
    name: str
    value: float
    limit: float


def attention(devices: Devices) -> Iterator[Error]:
    """Each kernel that these devices would use, forwards and backwards."""
    arch = synthetic.synthetic_model(_WORKLOAD).arch
    spec = arch.period[0].mixer
    assert isinstance(spec, AttentionSpec)
    for precision, limit in zip(_PRECISIONS, (1e-4, 3e-2), strict=True):
        compute = preferred_compute(arch, precision, devices[0].platform)
        kernels = {"pooled": attend_pooled, "dense": attend_dense}
        if compute.tree_attention:
            kernels[compute.tree_attention] = attend_tree
        for name, kernel in kernels.items():
            error = attention_error(kernel, spec, compute, devices[0])
            yield Error(f"{name} {precision}", error, limit)


def sampler(devices: Devices) -> Iterator[Error]:
    """The largest gap between the log-probs that the sampler and the trainer give a token."""
    cases = ["hosted float32", "hosted bfloat16", "compiled float32", "sharded bfloat16"]
    for case in cases[: 4 if devices[1:] else 3]:
        kind, precision = case.split()
        workload = dataclasses.replace(_WORKLOAD, compiled=kind == "compiled")
        with _trainer(workload, devices, precision, shard=kind == "sharded") as trainer:
            variables = place(_weights(trainer), devices, trainer.config.shard)
            episodes = trainer.player.rollouts(variables, _request(devices))
            rows = trained_rows(episodes.prefix, episodes.tokens, episodes.turn)
            gap = np.abs(trainer.learner.score(variables, rows, 0.8) - episodes.logp).max()
        yield Error(case, float(gap), 1e-3 if precision == "float32" else 0.1)


def gradient(devices: Devices) -> Iterator[Error]:
    """One batch on all the devices, sharded or not and packed either way, against one device."""
    with _trainer(_WORKLOAD, devices, "float32") as trainer:
        weights = _weights(trainer)
        episodes = trainer.player.rollouts(place(weights, devices), _request(devices))
    advantages = np.random.default_rng(0).standard_normal(episodes.logp.shape, np.float32)

    def gradient_on(own: Devices, tokens: int, packing: Packing, shard: bool) -> np.ndarray:
        workload = dataclasses.replace(_WORKLOAD, micro_batch_tokens=tokens)
        with _trainer(workload, own, "float32", shard) as trainer:
            trainer.learner.packing = packing
            state, metrics = trainer.update(trainer.init(weights), Batch(episodes, advantages), 1)
        # Adam's first moment is a fixed share of the clipped gradient.
        moment = jax.tree.leaves(on_host(optax.tree.get(state.train.opt_state, "mu")))
        norm = max(metrics["train/grad_norm"] or 0.0, 1.0)
        return np.concatenate([norm * np.asarray(x).ravel() for x in moment])

    expected = gradient_on(devices[:1], 512, "tree", shard=False)
    cases: list[tuple[Packing, bool]] = [("tree", False), ("flat", False)]
    if len(devices) > 1:
        cases.append(("tree", True))
    for packing, shard in cases:
        difference = gradient_on(devices, _WORKLOAD.micro_batch_tokens, packing, shard) - expected
        error = float(np.linalg.norm(difference) / np.linalg.norm(expected))
        how = f"{packing}, sharded" if shard else packing
        yield Error(f"{len(devices)} ({how}) against 1", error, 1e-5)


def resume(devices: Devices) -> Iterator[Error]:
    """SFT and 8 steps of RL on the game, and then the last 4 again, from a checkpoint."""
    sizes = f"sft.batch_size={16 * len(devices)}", f"rl.tasks={4 * len(devices)}"
    config = load_config("game", [*_SHORT_RUN.split(), *sizes, f"devices={len(devices)}"])
    with tempfile.TemporaryDirectory(prefix="turnax-") as folder:
        whole = train(config, folder, progress=False)
        shutil.rmtree(Path(folder, "checkpoints", "rl-8"))
        resumed = train(config, folder, progress=False)
    losses = [row["train/loss"] for row in whole if row["stage"] == "sft"]
    yield Error("SFT's last loss over its first", losses[-1] / losses[0], 0.2)
    # An accelerator does not add in a fixed order, and may sample another token a few steps on.
    steps, limit = (slice(-4, None), 0.0) if devices[0].platform == "cpu" else (slice(-4, -3), 0.02)
    again, first = (np.array([r["train/grad_norm"] for r in x[steps]]) for x in (resumed, whole))
    yield Error("gradient norm after the resume", float(np.abs(again / first - 1).max()), limit)


def _trainer(
    workload: Workload, devices: Devices, precision: str, shard: bool = False
) -> AbstractContextManager[Trainer]:
    overrides = [
        f"precision={precision}",
        f"shard={str(shard).lower()}",
        f"rl.tasks={2 * len(devices)}",
    ]
    return synthetic.synthetic_trainer(workload, overrides, devices)


def _weights(trainer: Trainer) -> Variables:
    """Larger than a new model's, whose attention is so even that a wrong mask would hardly show."""
    weights = synthetic.random_weights(trainer.player.model)
    return dict(jax.tree.map(lambda x: np.asarray(x) * (1 if np.all(x == 1) else 3), weights))


def _request(devices: Devices) -> RolloutRequest:
    return RolloutRequest("train", np.arange(2 * len(devices)), _WORKLOAD.group_size, 0.8, (0,))
