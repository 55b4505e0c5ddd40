"""Picks the fastest source of rollouts that a model and an environment allow, and its size."""

from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Trajectory, concatenate
from turnax.experiments import hosts
from turnax.experiments.config.schema import Config, RolloutConfig
from turnax.experiments.devices import Devices
from turnax.experiments.harness.tasks import Harness, open_harness
from turnax.experiments.models.model import Model
from turnax.experiments.rollout.compiled import CompiledRollouts
from turnax.experiments.rollout.dialogue import TURN_TOKENS, Dialogue, Limits
from turnax.experiments.rollout.environments import TRAINING_TASKS, TaskEnv, open_environment
from turnax.experiments.rollout.hosted import HostedRollouts
from turnax.experiments.rollout.request import Request, Rollouts
from turnax.experiments.rollout.splits import with_checked_split
from turnax.experiments.serving.sampler import CONTEXT_TOKENS, Sampler

if TYPE_CHECKING:
    from turnax.experiments.rollout.recorded import RecordedRollouts

_CPU_CACHE_BYTES = 1.6e9
_HARNESS_TURNS, _COMMANDS_AT_ONCE = 64, 32  # by default

Setting = TaskEnv | Harness  # where episodes are played


def open_setting(config: Config) -> Setting | None:
    if config.harness:
        return open_harness(config.harness)
    if config.env is None:
        return None
    timeout = config.rollout.step_timeout
    return with_checked_split(open_environment(config.env, timeout), timeout)


def evaluated_on(config: Config, setting: Setting) -> str:
    """What a success figure is measured on, in words."""
    return setting.held_out if config.eval.split == "eval" else TRAINING_TASKS


def open_rollouts(
    dialogue: Dialogue, config: RolloutConfig, devices: Devices, most: int
) -> Rollouts:
    """`most` is the number of episodes in the largest request that this host expects."""
    if dialogue.env.token_view is not None and dialogue.knows_symbols:
        env = dialogue.env.token_view(dialogue.chat.tokenizer)
        parallel = config.parallel or (128 if devices[0].platform == "cpu" else 4096) * len(devices)
        return CompiledRollouts(dialogue, env, parallel, devices)
    return open_hosted(dialogue, config, devices, most)


def over_hosts(source: Rollouts) -> Rollouts:
    return source if jax.process_count() == 1 else _OverHosts(source)


def open_hosted(
    dialogue: Dialogue, config: RolloutConfig, devices: Devices, most: int
) -> HostedRollouts:
    fit = rows_that_fit(dialogue.model.arch, dialogue.limits.max_tokens, devices)
    threads = config.threads and dialogue.env.token_view is None  # pure JAX waits for nothing
    return HostedRollouts(dialogue, min(config.parallel or fit, most), threads, devices)


def open_recorded(
    model: Model,
    harness: Harness,
    config: RolloutConfig,
    devices: Devices,
    most: int,
    folder: Path | None = None,
) -> "RecordedRollouts":
    """Starts the server and the harness. Finished episodes are kept in `folder`."""
    from turnax.experiments.rollout.recorded import RecordedRollouts  # which needs an extra

    tokens = min(config.max_tokens or CONTEXT_TOKENS, model.context_length)
    turn_tokens = min(config.turn_tokens or TURN_TOKENS, tokens)
    limits = Limits(config.max_turns or _HARNESS_TURNS, turn_tokens, tokens)
    rows = min(config.parallel or rows_that_fit(model.arch, tokens, devices), most)
    own = harness.config
    parallel = own.parallel or (min(rows, _COMMANDS_AT_ONCE) if own.command else rows)
    sampler = Sampler(model, min(rows, parallel), tokens, turn_tokens, devices)
    return RecordedRollouts(harness, sampler, limits, parallel, folder)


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
        shares = [Trajectory(*fields) for fields in hosts.gather(own)]
        return concatenate(shares).take(np.arange(groups * request.group_size))

    def close(self) -> None:
        self._source.close()
