"""Compiled rollouts, for a request from the host or inside a compiled step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from turnax.algos.keys import count_repeats, environment_seed, sampling_key
from turnax.algos.policy.sharding import AXIS
from turnax.algos.policy.transformer import Variables
from turnax.algos.sizes import next_multiple, power_of_two
from turnax.algos.step import RLState
from turnax.algos.trajectory import Trajectory
from turnax.envs.jax_rules import BROKEN
from turnax.experiments.config.schema import Config
from turnax.experiments.core.devices import Devices
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.placement import gathered
from turnax.experiments.rollout.episode_loop import (
    EpisodeLoop,
    Played,
    Starts,
    TemplateTokens,
    number_states,
)
from turnax.experiments.rollout.request import RolloutRequest
from turnax.experiments.tasks.tokenized import TokenizedEnv

# On each device: episodes at once, and whole contexts in one pass. A CPU likes its cache.
_ON_CPU, _ON_ACCELERATOR = (128, 16), (4096, 4096)


class GroupRollout(struct.PyTreeNode):
    """The `roll_out` of a compiled step. Each device plays a share, and all get the whole batch."""

    loop: EpisodeLoop
    pool: Any  # the training tasks, as the environment takes them
    temperature: float
    group_size: int = struct.field(pytree_node=False)
    episodes_at_once: int = struct.field(pytree_node=False)  # on a device
    with_states: bool = struct.field(pytree_node=False)

    def __call__(self, state: RLState, tasks: jax.Array, key: jax.Array) -> Trajectory:
        size, devices = self.group_size, jax.lax.axis_size(AXIS)
        count = len(tasks) * size
        wave = min(-(-count // devices), self.episodes_at_once)
        # The last wave is filled with copies, which are dropped below.
        places = jnp.minimum(jnp.arange(next_multiple(count, devices * wave)), count - 1)
        waves = places.reshape(devices, -1, wave)[jax.lax.axis_index(AXIS)]
        repeats = count_repeats(tasks)

        def play(places: jax.Array) -> Played:
            group, member = jnp.divmod(places, size)
            task, repeat = tasks[group], repeats[group]
            starts = Starts(
                tasks=jax.tree.map(lambda x: x[task], self.pool),
                seeds=jax.vmap(environment_seed, (None, 0, 0))(key, task, repeat),
                keys=jax.vmap(sampling_key, (None, 0, 0))(key, task, repeat * size + member),
            )
            return self.loop.play(state.train.variables, starts, self.temperature, state.step)

        shares = jax.lax.all_gather(jax.lax.map(play, waves), AXIS)
        played = jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:])[:count], shares)
        states = number_states(played.observations, size) if self.with_states else None
        return Played.as_trajectory(played, self.loop.template.prefix, tasks, size, states)


class CompiledRollouts:
    def __init__(self, tokenized: TokenizedEnv, parallel: int | None, devices: Devices) -> None:
        assert tokenized.env.jax_env
        self._spec = tokenized.env
        self._devices = devices
        episodes, contexts = _ON_CPU if devices[0].platform == "cpu" else _ON_ACCELERATOR
        self._episodes_at_once = max(parallel // len(devices), 1) if parallel else episodes
        ids = tokenized.prefix, sorted(tokenized.chat.stop_ids), tokenized.chat.end_id
        self.loop = EpisodeLoop(
            model=tokenized.model.transformer,
            limits=tokenized.limits,
            contexts_at_once=contexts,
            env=tokenized.env.jax_env(tokenized.chat.tokenizer),
            template=TemplateTokens(*(np.array(x, np.int32) for x in ids)),
        )

    def __call__(self, variables: Variables, request: RolloutRequest) -> Trajectory:
        """Training and evaluation share one compilation."""
        starts, devices = self.starts(request), len(self._devices)
        count = len(starts.keys)
        # Rounded up, so that requests of varying size, such as probes, seldom compile.
        wave = min(power_of_two(-(-count // devices)), self._episodes_at_once)
        places = np.minimum(np.arange(next_multiple(count, devices * wave)), count - 1)

        # Each device leaves its loop in its own time, so they cannot share the weights.
        weights = gathered(variables)
        settings = np.float32(request.temperature), np.int32(request.step)
        loop = self.loop.replace(top_tokens=request.top_tokens)
        results = [
            _pmapped(self._devices)(loop, weights, _take(starts, index), *settings)
            for index in places.reshape(-1, devices, wave)
        ]
        played: Played = jax.tree.map(
            lambda *x: np.concatenate(x).reshape(-1, *x[0].shape[2:])[:count],
            *jax.device_get(results),
        )
        self.check(played.rewards)
        size, states = request.group_size, None
        if request.with_states:
            states = np.asarray(_number_states(played.observations, size))
        tasks = request.tasks.astype(np.int32)
        return played.as_trajectory(self.loop.template.prefix, tasks, size, states)

    def starts(self, request: RolloutRequest) -> Starts:
        ids = self._spec.task_ids[request.split][request.tasks]
        tasks = self.loop.env.tasks(request.split, ids, request.task_overrides)
        repeat = functools.partial(np.repeat, repeats=request.group_size, axis=0)
        seeds = repeat(request.env_seeds())
        return Starts(jax.tree.map(repeat, tasks), seeds, request.keys().reshape(-1, 2))

    def for_steps(
        self, group_size: int, temperature: float, with_states: bool, top_tokens: int = 0
    ) -> GroupRollout:
        pool = self.loop.env.tasks("train", self._spec.task_ids["train"])
        sizes = group_size, self._episodes_at_once
        loop = self.loop.replace(top_tokens=top_tokens)
        return GroupRollout(loop, pool, float(temperature), *sizes, with_states)

    def check(self, rewards: np.ndarray) -> None:
        if not np.isfinite(rewards).all():
            raise UserError(f"{self._spec.name} is broken: {BROKEN}")

    def close(self) -> None:
        """There is nothing to release."""


def open_compiled(
    tokenized: TokenizedEnv, config: Config, devices: Devices
) -> CompiledRollouts | None:
    """That takes an environment in pure JAX, and a model whose tokens are its symbols."""
    arch = tokenized.model.arch
    if arch.is_recurrent or arch.experts_per_token:  # only the engine keeps their caches
        return None
    if tokenized.env.jax_env is None or not tokenized.knows_symbols or config.compile == "model":
        return None
    return CompiledRollouts(tokenized, config.rollout.parallel, devices)


@functools.cache
def _pmapped(devices: Devices) -> Any:
    return jax.pmap(EpisodeLoop.play, AXIS, in_axes=(None, None, 0, None, None), devices=devices)


def _take(tree: Any, index: np.ndarray) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


_number_states = jax.jit(number_states, static_argnums=1)
