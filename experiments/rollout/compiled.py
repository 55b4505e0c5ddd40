"""Compiled rollouts: an environment, the policy and the sampler in one XLA loop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from turnax.algos.packing import power_of_two
from turnax.algos.policy import decoding, sampling
from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import End, Host, Trajectory
from turnax.algos.update import AXIS
from turnax.experiments.devices import Devices
from turnax.experiments.rollout.dialogue import Dialogue, Limits
from turnax.experiments.rollout.request import Request
from turnax.experiments.rollout.token_env import NOTHING, TokenEnv

_LIVE = -1  # in place of an `End`
_READ_BLOCK = 8  # tokens of a reply read in one pass


class Controls(NamedTuple):
    """What a chat template adds to an environment's tokens."""

    prefix: Host
    stops: Host  # any of these ends a turn
    end: Host  # closes a turn that was cut short


class CompiledRollouts:
    def __init__(self, dialogue: Dialogue, env: TokenEnv, parallel: int, devices: Devices) -> None:
        self._env, self._parallel, self._devices = env, parallel, len(devices)
        ids = dialogue.prefix, sorted(dialogue.chat.stop_ids), dialogue.chat.end_id
        self._controls = Controls(*(np.array(x, np.int32) for x in ids))
        self._play = _pmapped(dialogue.model.arch, dialogue.limits, devices)

    def __call__(self, variables: Variables, request: Request) -> Trajectory:
        # Rows know nothing of their groups, so training and evaluation share one compilation.
        size, devices = request.group_size, self._devices
        task, seeds = (np.repeat(x, size) for x in (request.tasks, request.env_seeds()))
        rows = len(task)
        # Rounded up, so that requests of varying size, such as probes, seldom compile.
        per_device = min(power_of_two(-(-rows // devices)), max(self._parallel // devices, 1))
        tasks = self._env.tasks(request.split, request.tasks, request.contents)
        tasks = jax.tree.map(lambda x: np.repeat(x, size, axis=0), tasks)
        inputs = tasks, seeds, request.keys().reshape(rows, -1)
        settings = np.float32(request.temperature), np.int32(request.step)
        shared = self._env, variables, self._controls, *settings
        # The last wave is filled with copies, which are dropped below.
        waves = np.minimum(np.arange(rows + -rows % (devices * per_device)), rows - 1)
        played = [
            self._play(shared, jax.tree.map(lambda x, wave=wave: x[wave], inputs))
            for wave in waves.reshape(-1, devices, per_device)
        ]
        fields = jax.tree.map(
            lambda *x: np.concatenate(x).reshape(-1, *x[0].shape[2:])[:rows],
            *jax.device_get(played),
        )
        return Trajectory(prefix=self._controls.prefix, task=task.astype(np.int32), **fields)

    def close(self) -> None:
        """There is nothing to release."""


@functools.cache
def _pmapped(arch: Architecture, limits: Limits, devices: Devices) -> Any:
    def run(shared: tuple[Any, ...], rows: tuple[Any, ...]) -> dict[str, Any]:
        return play(arch, limits, *shared, *rows)

    return jax.pmap(run, AXIS, in_axes=(None, 0), devices=devices)


class _Record(NamedTuple):
    """The tokens so far, `[rows, T]`, and the model's state after the first `read` of them."""

    tokens: jax.Array
    logp: jax.Array
    turn: jax.Array
    length: jax.Array
    read: jax.Array
    hidden: jax.Array
    cache: decoding.Cache


class _Progress(NamedTuple):
    turn: jax.Array
    record: _Record
    episodes: Any
    rewards: jax.Array
    end: jax.Array
    truncated_turns: jax.Array


def play(
    arch: Architecture,
    limits: Limits,
    env: TokenEnv,
    variables: Variables,
    controls: Controls,
    temperature: jax.Array,
    step: jax.Array,
    tasks: Any,
    seeds: jax.Array,
    keys: jax.Array,
) -> dict[str, Any]:
    """Plays each task once, with `[rows, 2]` keys. Gives a `Trajectory`'s fields."""
    rows, width, keys = len(keys), limits.max_tokens, jax.random.wrap_key_data(keys)
    layers = decoding.unstack_layers(arch, variables, jnp.asarray(controls.prefix))
    weights = decoding.with_layers(arch, variables, layers)
    extend = functools.partial(decoding.extend, decoding.parts_of(arch), weights)

    slots = jnp.arange(rows * width).reshape(rows, width)
    episodes, opening = jax.vmap(env.begin, (0, 0, None))(tasks, seeds, step)
    record, fits = _append_reply(_blank(arch, rows, width), opening)

    def speak(record: _Record, turn: jax.Array, live: jax.Array) -> tuple[_Record, jax.Array]:
        noise = sampling.turn_noise(keys, turn, limits.turn_tokens)

        def next_token(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            i, record, speaking, said = carry
            record = _read(extend, slots, record, speaking, 1)
            logits = decoding.logits(arch, weights.unembedding, record.hidden)
            token, logp = sampling.sample(logits, noise[:, i], temperature)
            token = jnp.where(speaking, token, NOTHING)
            record = _append(record, token[:, None], logp[:, None], turn)
            has_room = (record.length < width) & (i + 1 < noise.shape[1])
            speaking &= has_room & ~jnp.isin(token, controls.stops)
            return i + 1, record, speaking, said.at[:, i].set(token)

        start = 0, record, live, jnp.full(noise.shape, NOTHING)
        _, record, _, said = jax.lax.while_loop(lambda c: c[2].any(), next_token, start)
        return record, said

    def next_turn(progress: _Progress) -> _Progress:
        turn, record, episodes, rewards, end, truncated = progress
        live = end == _LIVE
        record, said = speak(_read(extend, slots, record, live, _READ_BLOCK), turn, live)
        outcome = jax.vmap(env.step)(episodes, said)
        episodes = jax.vmap(_choose)(live, outcome.state, episodes)

        stopped = jnp.isin(said, controls.stops).any(-1, keepdims=True)
        reply = jnp.hstack([jnp.where(stopped, NOTHING, controls.end), outcome.reply])
        record, fits = _append_reply(record, jnp.where(live[:, None], reply, NOTHING))
        out_of_turns = outcome.truncated | (turn + 1 >= limits.max_turns)
        end = jnp.select(
            [~live, outcome.terminated, out_of_turns, ~fits],
            [end, End.FINISHED.value, End.TURN_LIMIT.value, End.TOKEN_LIMIT.value],
            _LIVE,
        )
        rewards = rewards.at[:, turn].set(jnp.where(live, outcome.reward, 0))
        truncated += live & ~stopped[:, 0]
        return _Progress(turn + 1, record, episodes, rewards, end, truncated)

    start = _Progress(
        turn=jnp.int32(0),
        record=record,
        episodes=episodes,
        rewards=jnp.zeros((rows, limits.max_turns), jnp.float32),
        # A prompt that leaves no room is not the agent's failure.
        end=jnp.where(fits, _LIVE, End.ENV_ERROR.value).astype(jnp.int32),
        truncated_turns=jnp.zeros(rows, jnp.int32),
    )
    final = jax.lax.while_loop(lambda progress: (progress.end == _LIVE).any(), next_turn, start)
    success, metrics = jax.vmap(env.judge)(final.episodes)
    fields = {name: getattr(final.record, name) for name in ("tokens", "logp", "turn")}
    return fields | {
        "length": final.record.length[:, None],
        "rewards": final.rewards,
        "end": final.end,
        "truncated_turns": final.truncated_turns,
        "success": success,
        "metrics": metrics,
    }


def _blank(arch: Architecture, rows: int, width: int) -> _Record:
    zeros = jnp.zeros((rows, width), jnp.int32)
    return _Record(
        tokens=zeros,
        logp=zeros.astype(jnp.float32),
        turn=zeros - 1,
        length=zeros[:, 0],
        read=zeros[:, 0],
        hidden=jnp.zeros((rows, arch.width), jnp.float32),
        cache=decoding.empty_cache(arch, rows * width),
    )


def _append(record: _Record, tokens: jax.Array, logp: Any = 0.0, turn: Any = -1) -> _Record:
    """Adds each row's tokens other than `NOTHING`."""
    real = tokens != NOTHING
    place = jnp.where(real, record.length[:, None] + real.cumsum(-1) - 1, record.tokens.shape[1])
    where = jnp.arange(len(tokens))[:, None], place
    return record._replace(
        tokens=record.tokens.at[where].set(tokens),
        logp=record.logp.at[where].set(logp),
        turn=record.turn.at[where].set(turn),
        length=record.length + real.sum(-1),
    )


def _append_reply(record: _Record, tokens: jax.Array) -> tuple[_Record, jax.Array]:
    """Adds the tokens where they leave room for an answer, and says where they did."""
    fits = record.length + (tokens != NOTHING).sum(-1) < record.tokens.shape[1]
    return _append(record, jnp.where(fits[:, None], tokens, NOTHING)), fits


def _read(
    extend: Callable[..., Any], slots: jax.Array, record: _Record, rows: jax.Array, block: int
) -> _Record:
    """Runs the model over the unread tokens of `rows`, `block` at a time."""

    def unread(record: _Record) -> jax.Array:
        return jnp.where(rows, jnp.minimum(record.length - record.read, block), 0)

    def read_block(record: _Record) -> _Record:
        count, places = unread(record), record.read[:, None] + jnp.arange(block)
        tokens = jnp.take_along_axis(record.tokens, places, 1, mode="clip")
        hidden, cache = extend(record.cache, decoding.Blocks(slots, record.read, tokens, count))
        hidden = jnp.where(count[:, None] > 0, hidden, record.hidden)
        return record._replace(read=record.read + count, hidden=hidden, cache=cache)

    return jax.lax.while_loop(lambda record: unread(record).any(), read_block, record)


def _choose(condition: jax.Array, yes: Any, no: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), yes, no)
