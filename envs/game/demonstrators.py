"""Scripted players. They act only on what their observations have shown."""

import jax
import jax.numpy as jnp

from turnax.envs.declaration import Call, first_call
from turnax.envs.game import rules
from turnax.envs.game.rules import State

_CROSSINGS = rules.SMOKE, rules.FIRE, rules.VEHICLE, rules.DETOUR


def expert(state: State, key: jax.Array) -> Call:
    """Picks the crossing that is safe against this enemy, and checks the distance."""
    return _follow_order(state, _safe_crossing(state), checks=state.ally_hp > rules.BLEED)


def trainee(state: State, key: jax.Array) -> Call:
    """Has been taught about riflemen and snipers, and guesses against gunners and tanks."""
    taught = (state.task.enemy == rules.RIFLEMAN) | (state.task.enemy == rules.SNIPER)
    crossing = jnp.where(taught, _safe_crossing(state), _guessed_crossing(state, key))
    return _follow_order(state, crossing, checks=jnp.zeros((), bool))


def novice(state: State, key: jax.Array) -> Call:
    """Knows the tools and the order, but no enemy. It checks the distance half of the time."""
    crossing_key, check_key = jax.random.split(key)
    crossing = _guessed_crossing(state, crossing_key)
    return _follow_order(state, crossing, checks=jax.random.bernoulli(check_key))


def _safe_crossing(state: State) -> jax.Array:
    task = state.task
    far_gunner = (task.enemy == rules.GUNNER) & (task.enemy_distance > rules.CLOSE_RANGE)
    crossing = jnp.where(far_gunner, rules.DETOUR, jnp.array(_CROSSINGS)[task.enemy])
    crossing = jnp.where(state.smoke_thrown & (crossing == rules.SMOKE), rules.MOVE, crossing)
    return jnp.where(state.screen > 0, rules.MOVE, crossing)


def _guessed_crossing(state: State, key: jax.Array) -> jax.Array:
    """Any of the four, or a dash across the open."""
    crossing = jax.random.choice(key, jnp.array([*_CROSSINGS, rules.MOVE]))
    under_way = state.smoke_thrown | (state.screen > 0) | (state.exposed_moves > 0)
    return jnp.where(under_way, rules.MOVE, crossing)


def _follow_order(state: State, crossing: jax.Array, checks: jax.Array) -> Call:
    plan = [
        (~state.detected, rules.STATUS, 0),
        (state.healed, rules.MOVE, rules.TO_COVER),
        (state.distance > 0, crossing, rules.TO_ALLY),
        (checks & ~state.checked, rules.CHECK, 0),
        (True, rules.USE, state.task.item),
    ]
    return first_call(rules.TOOLS, plan)


DEMONSTRATORS = {"expert": expert, "trainee": trainee, "novice": novice}
