"""An environment, the policy and the sampler in one XLA loop."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from turnax.algos.packing.equal_rows import first_equal_row
from turnax.algos.policy import decoding, sampling
from turnax.algos.policy.transformer import Transformer, Variables
from turnax.algos.trajectory import End, Trajectory
from turnax.experiments.inference.compiled import CompiledDecoder, Contexts
from turnax.experiments.tasks.token_env import PAD, TokenEnv
from turnax.experiments.tasks.tokenized import Limits

_LIVE = -1  # in place of an `End`


class TemplateTokens(NamedTuple):
    """What a chat template adds to an environment's tokens."""

    prefix: np.ndarray
    stops: np.ndarray  # any of these ends a turn
    end: np.ndarray  # closes a turn that was cut short


class Starts(NamedTuple):
    """Each has a first axis of episodes."""

    tasks: Any  # as the environment takes them
    seeds: Any
    keys: Any  # the data of the keys to sample with


class Played(NamedTuple):
    """Each has a first axis of episodes. They know nothing of their groups."""

    tokens: Any  # [R, T], like the next three
    logp: Any
    turn: Any
    details: Any
    length: Any  # [R]
    rewards: Any  # [turns]
    observations: Any  # [turns, W] with which each turn began, and only `PAD` after the end
    end: Any
    truncated_turns: Any
    success: Any = None
    metrics: Any = None

    def as_trajectory(self, prefix: Any, tasks: Any, group_size: int, states: Any) -> Trajectory:
        tokens, logp, turn = (x.reshape(len(x), -1) for x in (self.tokens, self.logp, self.turn))
        details = {name: x.reshape(*tokens.shape, -1) for name, x in self.details.items()}
        return Trajectory(
            prefix=prefix,
            tokens=tokens,
            length=self.length,
            logp=logp,
            turn=turn,
            loss_mask=turn >= 0,
            rewards=self.rewards,
            success=self.success,
            end=self.end,
            task=tasks.repeat(group_size),
            group=np.arange(len(tokens), dtype=np.int32) // group_size,
            truncated_turns=self.truncated_turns,
            metrics=self.metrics,
            states=states,
            details=details or None,
        )


class _Carry(NamedTuple):
    turn: jax.Array
    contexts: Contexts
    episodes: Any  # the environment's states
    observation: jax.Array
    window: jax.Array  # [episodes, history, tokens] the latest turns, each with its reply
    played: Played


class EpisodeLoop(struct.PyTreeNode):
    model: Transformer = struct.field(pytree_node=False)
    limits: Limits = struct.field(pytree_node=False)
    contexts_at_once: int = struct.field(pytree_node=False)
    env: TokenEnv
    template: TemplateTokens
    top_tokens: int = struct.field(pytree_node=False, default=0)  # to report with each draw

    def play(self, variables: Variables, starts: Starts, temperature: Any, step: Any) -> Played:
        """Plays an episode from each start. `step` is the RL step, which a reward may read."""
        env, limits, count = self.env, self.limits, len(starts.keys)
        weights = decoding.prepare(self.model, variables, jnp.asarray(self.template.prefix))
        sizes = env.usual_reply, self.contexts_at_once, self.top_tokens
        decoder = CompiledDecoder(self.model, weights, temperature, self.template.stops, *sizes)

        episodes, prompt = jax.vmap(env.reset, (0, 0, None))(starts.tasks, starts.seeds, step)
        contexts, fits = decoder.restart(prompt, jnp.ones(count, bool), limits.max_tokens)
        no_action = jnp.full((count, limits.turn_tokens), PAD)
        reply_size = jax.eval_shape(jax.vmap(env.step), episodes, no_action).reply.shape[1]
        observation_size = max(prompt.shape[1], reply_size)

        shown = 0 if limits.rows == 1 else limits.history or 0
        window = jnp.full((count, shown, limits.turn_tokens + 1 + reply_size), PAD)
        rows = count, limits.rows, limits.max_tokens
        played = Played(
            tokens=jnp.zeros(rows, jnp.int32),
            logp=jnp.zeros(rows),
            turn=jnp.full(rows, -1),
            details=sampling.no_top_tokens(rows, self.top_tokens, self.model.arch.vocab_size),
            length=jnp.zeros(rows[:2], jnp.int32),
            rewards=jnp.zeros((count, limits.max_turns)),
            observations=jnp.full((count, limits.max_turns, observation_size), PAD),
            # A prompt that leaves no room is not the agent's failure.
            end=jnp.where(fits, _LIVE, End.ENV_ERROR.value),
            truncated_turns=jnp.zeros(count, jnp.int32),
        )
        observation = _from_the_left(prompt, observation_size)
        keys = jax.random.wrap_key_data(starts.keys)
        final = jax.lax.while_loop(
            lambda carry: (carry.played.end == _LIVE).any(),
            functools.partial(self._turn, decoder, keys, prompt),
            _Carry(jnp.int32(0), contexts, episodes, observation, window, played),
        )
        success, metrics = jax.vmap(env.verify)(final.episodes)
        return final.played._replace(success=success, metrics=metrics)

    def _turn(
        self, decoder: CompiledDecoder, keys: jax.Array, prompt: jax.Array, carry: _Carry
    ) -> _Carry:
        turn, played, limits = carry.turn, carry.played, self.limits
        live = played.end == _LIVE
        noise = sampling.turn_noise(keys, turn, limits.turn_tokens)
        contexts, action = decoder.generate(carry.contexts, live, noise, turn)
        outcome = jax.vmap(self.env.step)(carry.episodes, action)

        stopped = jnp.isin(action, self.template.stops).any(-1)
        closing = jnp.where(stopped, PAD, self.template.end)
        reply = jnp.column_stack([closing, outcome.reply])
        out_of_turns = outcome.truncated | (turn + 1 >= limits.max_turns)
        goes_on = live & ~outcome.terminated & ~out_of_turns
        row = turn - (limits.max_turns - limits.rows)  # before the window is full, below 0
        stays_in_row = live & ~(goes_on & (row >= 0))
        contexts, fits = contexts.observe(jnp.where(stays_in_row[:, None], reply, PAD))
        played = _with_row(played, jnp.maximum(row, 0), contexts, live)

        window = carry.window
        if limits.rows > 1 and limits.history == 0:
            contexts, fits = decoder.restart(outcome.reply, goes_on, limits.max_tokens)
        elif limits.rows > 1:
            latest = jnp.hstack([action, reply])[:, None]
            window = jnp.concatenate([window[:, 1:], latest], axis=1)
            shown = jnp.hstack([prompt, window.reshape(len(window), -1)])
            restart = functools.partial(decoder.restart, shown, goes_on, limits.max_tokens)
            contexts, fits = jax.lax.cond(row >= 0, restart, lambda: (contexts, fits))

        end = jnp.select(
            [~live, outcome.terminated, out_of_turns, ~fits],
            [played.end, End.FINISHED.value, End.TURN_LIMIT.value, End.TOKEN_LIMIT.value],
            _LIVE,
        )
        observed = jnp.where(live[:, None], carry.observation, PAD)
        played = played._replace(
            rewards=played.rewards.at[:, turn].set(jnp.where(live, outcome.reward, 0)),
            observations=played.observations.at[:, turn].set(observed),
            end=end,
            truncated_turns=played.truncated_turns + (live & ~stopped),
        )
        episodes = jax.vmap(_choose)(live, outcome.state, carry.episodes)
        observation = _from_the_left(outcome.reply, observed.shape[1])
        return _Carry(turn + 1, contexts, episodes, observation, window, played)


def number_states(observations: jax.Array, group_size: int) -> jax.Array:
    """Numbers each group's distinct observations, in the order in which they first appear."""

    def in_group(seen: jax.Array) -> jax.Array:
        is_played = (seen != PAD).any(-1)
        first = first_equal_row(seen, is_played)
        is_new = is_played & (first == jnp.arange(len(seen)))
        return jnp.where(is_played, (is_new.cumsum() - 1)[first], -1)

    episodes, turns, size = observations.shape
    by_group = observations.reshape(-1, group_size * turns, size)
    return jax.vmap(in_group)(by_group).reshape(episodes, turns)


def _with_row(played: Played, row: jax.Array, contexts: Contexts, live: jax.Array) -> Played:
    def updated(rows: jax.Array, new: jax.Array) -> jax.Array:
        return rows.at[:, row].set(jax.vmap(_choose)(live, new, rows[:, row]))

    names = "tokens", "logp", "turn", "details", "length"
    old, new = ({name: getattr(x, name) for name in names} for x in (played, contexts))
    return played._replace(**jax.tree.map(updated, old, new))


def _from_the_left(tokens: jax.Array, size: int) -> jax.Array:
    """Moves each row's `PAD` to its end, so that equal texts are equal rows."""
    places = jnp.where(tokens != PAD, (tokens != PAD).cumsum(-1) - 1, size)
    return (
        jnp.full((len(tokens), size), PAD).at[jnp.arange(len(tokens))[:, None], places].set(tokens)
    )


def _choose(condition: jax.Array, yes: Any, no: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), yes, no)
