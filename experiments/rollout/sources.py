"""Picks the fastest source of rollouts that a model and an environment allow, and its size."""

import jax
import numpy as np

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Trajectory, concatenate
from turnax.experiments import hosts
from turnax.experiments.config.schema import RolloutConfig
from turnax.experiments.devices import Devices
from turnax.experiments.rollout.compiled import CompiledRollouts
from turnax.experiments.rollout.dialogue import Dialogue
from turnax.experiments.rollout.hosted import HostedRollouts
from turnax.experiments.rollout.request import Request, Rollouts

_CPU_CACHE_BYTES = 1.6e9


def open_rollouts(
    dialogue: Dialogue, config: RolloutConfig, devices: Devices, most: int
) -> Rollouts:
    """`most` is the number of episodes in the largest request that is expected."""
    source: Rollouts
    if dialogue.env.token_view is not None and dialogue.knows_symbols:
        env = dialogue.env.token_view(dialogue.chat.tokenizer)
        parallel = config.parallel or (128 if devices[0].platform == "cpu" else 4096) * len(devices)
        source = CompiledRollouts(dialogue, env, parallel, devices)
    else:
        source = open_hosted(dialogue, config, devices, -(-most // jax.process_count()))
    return source if jax.process_count() == 1 else _OverHosts(source)


def open_hosted(
    dialogue: Dialogue, config: RolloutConfig, devices: Devices, most: int
) -> HostedRollouts:
    fit = rows_that_fit(dialogue.model.arch, dialogue.limits.max_tokens, devices)
    threads = config.threads and dialogue.env.token_view is None  # pure JAX waits for nothing
    return HostedRollouts(dialogue, min(config.parallel or fit, most), threads, devices)


def rows_that_fit(arch: Architecture, tokens: int, devices: Devices) -> int:
    """How many contexts of that length to keep in the KV cache at once."""
    token_bytes = (
        2 * arch.layers * arch.kv_heads * arch.head_dim * np.dtype(arch.arithmetic.dtype).itemsize
    )
    memory = (devices[0].memory_stats() or {}).get("bytes_limit")
    budget = memory / 4 * len(devices) if memory else _CPU_CACHE_BYTES
    return min(max(int(budget / (token_bytes * tokens)), 8), 256 * len(devices))


class _OverHosts:
    """Each host plays some of the groups, and all get the whole batch."""

    def __init__(self, source: Rollouts) -> None:
        self._source = source

    def __call__(self, variables: Variables, request: Request) -> Trajectory:
        groups = len(request.tasks)
        # A host without a group plays a copy, to keep in step with the rest.
        places = np.arange(max(groups, jax.process_count())) % groups
        own = self._source(variables, request.take(places[hosts.own_share(len(places))]))
        return concatenate(hosts.gather(own)).take(np.arange(groups * request.group_size))

    def close(self) -> None:
        self._source.close()
