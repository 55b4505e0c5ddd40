"""Lowers a run's sampler and its update for H100s, with the defaults that it would have there."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from turnax.algos.batch import trained_rows
from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.initialization import weight_shapes
from turnax.algos.policy.transformer import Transformer
from turnax.algos.update import TrainState
from turnax.experiments.config.schema import Config
from turnax.experiments.core.placement import place
from turnax.experiments.inference.engine import Engine
from turnax.experiments.models.compute import preferred_compute, without_library_kernel
from turnax.experiments.models.memory import rows_that_fit, within_memory
from turnax.experiments.runs.policies import split_weights
from turnax.experiments.studies.h100.target import MEMORY, h100_devices
from turnax.experiments.tasks.tokenized import Limits
from turnax.experiments.training.learner import HostLearner
from turnax.experiments.training.optimizer import optimizer_of, state_shapes
from turnax.experiments.training.parts import blank_details, policy_objective


class Programs(NamedTuple):
    model: Transformer
    rows: int  # of the sampler, on each device
    tokens: int  # in a row
    micro_batch_tokens: int
    prefill: Any
    decoding: Any
    update: Any


def lower_programs(
    arch: Architecture, config: Config, prefix_tokens: int = 0, **changes: Any
) -> Programs:
    """Every episode fills `rollout.max_tokens`. Attention is plain XLA, as cuDNN needs a device.

    `changes` are to the fields of `ComputeConfig`.
    """
    tokens = config.rollout.max_tokens
    assert tokens
    devices = h100_devices(config.devices or 1)
    compute = without_library_kernel(preferred_compute(arch, config.precision, "gpu"))
    compute = within_memory(compute, arch, config, len(devices), 0.75 * MEMORY, trains=True)
    model = Transformer(arch, dataclasses.replace(compute, **changes))
    state = _state_shapes(arch, config, devices)
    prefix = np.zeros(prefix_tokens, np.int32)

    episodes = config.rl.tasks * config.rl.group_size
    rows = min(rows_that_fit(model, tokens, devices), episodes)
    engine = Engine(model, prefix, rows, tokens, devices)
    sampler = engine.lowered(state.variables)

    learner = HostLearner(model, devices, config.micro_batch_tokens, packing="tree")
    blank = np.zeros((episodes // config.rl.minibatches, tokens), np.int32)
    zeros = blank.astype(np.float32)
    targets = dict.fromkeys(["advantages", "old_logp", "sampler_logp"], zeros)
    objective, _ = policy_objective(config, Limits(1, tokens, tokens), compute.dtype)
    optimizer = optimizer_of(config, "rl", learning_rate=1.0)
    details = blank_details(config, arch, blank.shape)
    batch = trained_rows(prefix, blank, blank - 1, details=details, **targets)
    update = learner.lowered(state, batch, objective, optimizer)
    sizes = engine.cache.rows_per_device, tokens, learner.micro_batch_tokens
    return Programs(model, *sizes, sampler["prefill"], sampler["decoding"], update)


def _state_shapes(arch: Architecture, config: Config, devices: Any) -> TrainState:
    """Frozen weights are in bfloat16, as in most models' files."""
    trained, frozen = split_weights(weight_shapes(arch))
    frozen = jax.tree.map(lambda x: x.update(dtype=jnp.bfloat16), frozen)
    opt_state = state_shapes(optimizer_of(config, "rl", learning_rate=1.0), trained)
    state: TrainState = place(TrainState(trained, frozen, opt_state), devices, config.shard)
    return state
