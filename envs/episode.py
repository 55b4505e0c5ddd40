"""What every built-in environment's episodes have in common: bad calls, payment and ending."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from turnax.envs.declaration import ABSENT, Call, Environment, Field
from turnax.envs.events import Amount, Events
from turnax.envs.messages import BAD_ARGUMENTS, ERRORS, MALFORMED, UNKNOWN_TOOL

ERROR = Field("error", ERRORS)  # an episode's observations have it after the environment's own
# Differences of multiples of this are exact in float32, up to 8. So episodes with equal rewards
# have equal returns, and no rounding error becomes an advantage.
_CENT = 2.0**-21


class Turn(NamedTuple):
    """An agent's message, as read."""

    call: Call
    error: Amount = ABSENT  # an index into `ERRORS`
    chatter: Amount = False
    language_change: Amount = False
    polite: Amount = False
    forbidden: Amount = False


class EpisodeState(NamedTuple):
    state: Any
    events: Events  # so far
    paid: jax.Array
    audit: dict[str, Amount]  # so far
    erred: jax.Array  # in the last turn
    bad_calls: jax.Array
    terminated: jax.Array


def begin(
    env: Environment, task: Any, seed: jax.Array, training_step: Amount
) -> tuple[EpisodeState, jax.Array]:
    """The start of an episode, and its first observation."""
    state, observation = env.reset(task, jax.random.key(seed))
    zero, call = jnp.float32(0), Call(jnp.int32(0), jnp.zeros(env.max_parameters, jnp.int32))
    blank = jax.tree.map(lambda _: zero, jax.eval_shape(env.step, state, call))
    events, no = blank.events._replace(training_step=zero + training_step), jnp.bool(False)
    audit = blank.audit | dict.fromkeys(_audit(Turn(call), no, no), zero)
    return EpisodeState(state, events, zero, audit, no, zero, no), jnp.append(observation, ABSENT)


def advance(
    env: Environment, episode: EpisodeState, turn: Turn
) -> tuple[EpisodeState, jax.Array, jax.Array]:
    """Plays a turn, and returns the episode, the observation and the reward.

    A turn is paid the change in the episode's reward, so the return is right wherever the episode
    is cut off. One with an error is counted, and time passes in it. One after the end changes
    nothing at all.
    """
    live = ~is_over(env, episode)
    acts = live & (turn.error == ABSENT)
    call, moves = turn.call, acts
    if env.idle_tool is not None:
        call, moves = call._replace(tool=jnp.where(acts, call.tool, env.idle_tool)), live
    state, observation, happened, done, noted = env.step(episode.state, call)
    counted = Events(
        turns=1,
        calls=acts & (happened.answers == 0),
        malformed=turn.error == MALFORMED,
        failed_calls=turn.error > MALFORMED,
        chatter=turn.chatter,
        language_changes=turn.language_change,
        polite=turn.polite,
        forbidden_commands=turn.forbidden,
        details=jax.tree.map(jnp.zeros_like, happened.details),
    )
    events = jax.tree.map(
        lambda total, a, b: total + moves * jnp.float32(a) + live * jnp.float32(b),
        *(episode.events, happened, counted),
    )
    refused = happened.failed_calls, happened.disallowed_calls, happened.unconfirmed_writes
    erred = ~acts | jnp.array([*refused, noted.get("bad_arguments", 0)]).any()
    own = _audit(turn, erred, episode.erred)
    audit = {
        name: total + acts * jnp.float32(noted.get(name, 0)) + live * jnp.float32(own.get(name, 0))
        for name, total in episode.audit.items()
    }
    due = jnp.round(jnp.float32(env.reward(events).value) / _CENT) * _CENT
    new = EpisodeState(
        state=jax.tree.map(lambda new, old: jnp.where(moves, new, old), state, episode.state),
        events=events,
        paid=due,
        audit=audit,
        erred=jnp.where(live, erred, episode.erred),
        bad_calls=episode.bad_calls + (live & ~acts),
        terminated=episode.terminated | (moves & done),
    )
    return new, jnp.append(jnp.where(moves, observation, ABSENT), turn.error), due - episode.paid


def is_over(env: Environment, episode: EpisodeState) -> jax.Array:
    return jnp.logical_or(episode.terminated, episode.events.turns >= env.max_turns)


def verify(env: Environment, episode: EpisodeState) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The verifier's verdict and the metrics, were the episode to end now. NaN is no value."""
    (success, metrics), events = env.verify(episode.state), episode.events
    metrics = metrics | {"valid_calls": 1 - episode.bad_calls / jnp.maximum(events.turns, 1)}
    metrics |= episode.audit | {name: getattr(events, name) for name in ("calls", *env.measures)}
    metrics |= {f"reward/{name}": value for name, value in env.reward(events).metrics.items()}
    return success, {name: jnp.float32(value) for name, value in metrics.items()}


def _audit(turn: Turn, erred: jax.Array, erred_before: jax.Array) -> dict[str, Amount]:
    return {
        "malformed": turn.error == MALFORMED,
        "unknown_tools": turn.error == UNKNOWN_TOOL,
        "bad_arguments": turn.error == BAD_ARGUMENTS,
        "error_turns": erred,
        "turns_after_error": erred_before,
        "errors_after_error": erred_before & erred,
    }
