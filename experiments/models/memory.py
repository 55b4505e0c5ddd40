"""How a device's memory is shared out, and what to change when it is not enough.

These are rough sums, for choosing defaults. `turnax memory` measures the compiled programs.
"""

import contextlib
import dataclasses
import errno
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.experts import is_of_experts
from turnax.algos.policy.initialization import weight_shapes
from turnax.algos.policy.transformer import Transformer
from turnax.algos.sizes import power_of_two
from turnax.experiments.config.schema import ADAMW, Config
from turnax.experiments.core.devices import Devices, memory_limit, on_all_hosts
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.files import disk_error_in
from turnax.experiments.core.placement import bytes_per_device

_FEWEST_TOKENS, _MOST_TOKENS = 512, 4096  # in a micro-batch, by default
_CACHE_SHARE = 0.75  # of what a rollout finds free. The rest is for its temporaries


class Held(NamedTuple):
    """The bytes that each device must hold, whatever the batch."""

    lasting: int
    gradient: int  # during an update


def held_bytes(arch: Architecture, config: Config, devices: int, trains: bool) -> Held:
    """A frozen weight takes at least 2 bytes, and one that trains takes 4.

    So do its gradient, each of AdamW's moments and any reference. Another optimiser may have no
    state at all.
    """
    counts = _weight_counts(arch)
    trained = counts.pop("lora" if arch.lora_rank else "params") if trains else 0
    has_reference = config.rl.kl_coef > 0 and "rl" in config.plan
    has_adamw = any(config.stage(name).optimizer.name == ADAMW for name in config.plan)
    lasting = 2 * sum(counts.values()) + 4 * (1 + 2 * has_adamw + has_reference) * trained
    shards = devices if config.shard else 1
    return Held(lasting // shards, 4 * trained // shards)


def within_memory(
    compute: ComputeConfig,
    arch: Architecture,
    config: Config,
    devices: int,
    limit: float,
    trains: bool,
) -> ComputeConfig:
    """Shares out an accelerator's memory. An update and a rollout take turns in what is left."""
    limit = limit // 2**28 * 2**28  # hosts' limits differ a little
    held = held_bytes(arch, config, devices, trains)
    spare = max(limit - sum(held), limit / 16) / 3

    free = limit - held.lasting
    if trains and (config.rl.lag or config.rl.teacher or config.rl.judge):
        free = 2 * spare  # an update runs meanwhile, or other models take an unknown share
    itemsize = jnp.dtype(compute.dtype).itemsize
    experts = itemsize * _expert_weights(arch)  # which the sampler leaves sharded
    whole_copy = itemsize * sum(_weight_counts(arch).values()) + 4 * arch.vocab_size * arch.width
    gathers_once = config.shard and whole_copy - experts <= free / 2
    gathered = whole_copy - experts if gathers_once else 0
    free -= gathered
    if trains and not arch.lora_rank:
        free -= (whole_copy - gathered) / (devices if config.shard else 1)
    return dataclasses.replace(
        compute,
        spare_bytes=int(spare),
        cache_bytes=int(max(_CACHE_SHARE * free, limit / 48)),
        gathers_once=gathers_once,
        has_own_memory=True,
    )


def _weight_counts(arch: Architecture) -> dict[str, int]:
    shapes = weight_shapes(arch).items()
    return {name: sum(x.size for x in jax.tree.leaves(tree)) for name, tree in shapes}


def _expert_weights(arch: Architecture) -> int:
    weights = jax.tree.leaves_with_path(weight_shapes(arch))
    return sum(x.size for path, x in weights if is_of_experts(path))


def most_episodes(config: Config, model: Transformer, trained: int, evaluated: int) -> int:
    """Chooses how many rows are worth having, for requests of these numbers of episodes.

    In a cache of rows, an idle row costs as much as a busy one, so evaluation makes do with RL's.
    """
    if model.caches_rows and "rl" in config.plan:
        return config.rl.tasks * config.rl.group_size
    return max(trained, evaluated)


def rows_that_fit(model: Transformer, tokens: int, devices: Devices) -> int:
    """Computes the default of `rollout.parallel`: contexts of that length to keep in the cache."""
    cache = jax.eval_shape(lambda: model.empty_cache(tokens, 1 if model.caches_rows else None))
    rows = model.compute.cache_bytes // bytes_per_device(cache)
    if model.compute.has_own_memory:
        return min(max(rows, 1), 256) * len(devices)
    return min(max(rows, 4), 256 * len(devices))  # CPUs share one memory


def tokens_that_fit(model: Transformer) -> int:
    """Computes the default of `micro_batch_tokens`, from what the backward pass must hold.

    That is each layer's input, and the activations of one repeat of the period.
    """
    arch, compute = model.arch, model.compute
    if not compute.has_own_memory:
        return _FEWEST_TOKENS
    token_bytes = 4 * (arch.layers * arch.width + 4 * arch.saved_width // arch.repeats)
    fitting = power_of_two(compute.spare_bytes // token_bytes + 1) // 2
    return min(max(fitting, _FEWEST_TOKENS), _MOST_TOKENS)


def device_bytes(devices: Devices) -> float:
    """CPU devices share the machine's memory."""
    if (own := memory_limit(devices[0])) or not hasattr(os, "sysconf"):
        return own or math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / len(devices)


def check_fits(arch: Architecture, config: Config, devices: Devices) -> None:
    """Refuses a run whose state alone is too large, before any weight is read."""
    needed = sum(held_bytes(arch, config, len(on_all_hosts(devices)), any(config.plan.values())))
    if needed > (limit := device_bytes(devices)):
        raise UserError(
            f"the weights and the optimiser need at least {needed / 1e9:.1f} GB on each device, "
            f"which has {limit / 1e9:.1f} GB. {' '.join(state_advice(config))} "
            "`turnax memory` shows what a config needs."
        )


def state_advice(config: Config) -> Iterator[str]:
    yield "Add devices." if config.shard else "Set shard=true, with several devices."
    if not config.policy.lora_rank:
        yield "Set policy.lora_rank, to train adapters."
        yield from ["Set rl.kl_coef=0, to drop the reference."] * (config.rl.kl_coef > 0)


def _is_out_of_memory(error: Exception) -> bool:
    text = str(error)
    if isinstance(error, MemoryError) or "Out of memory" in text:
        return True
    # tensorstore gives the same status when it runs out of disk space or of file descriptors.
    is_of_a_file = disk_error_in(error) or os.strerror(errno.EMFILE) in text
    return "RESOURCE_EXHAUSTED" in text and not is_of_a_file


@contextlib.contextmanager
def naming_memory_errors(config: Config) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        text = str(error)
        if not _is_out_of_memory(error):
            raise
        lower = "Lower micro_batch_tokens, rollout.parallel or rollout.max_tokens."
        advice = " ".join([lower, *state_advice(config), *["Set rl.lag=0."] * (config.rl.lag > 0)])
        raise UserError(
            f"out of memory ({text.partition(chr(10))[0][:160]}). {advice} "
            "`turnax memory` shows what a config needs."
        ) from error
