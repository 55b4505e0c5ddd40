"""The game, with a metric for each route, and a demonstrator who sometimes dashes."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from turnax.envs.built_in import declare
from turnax.envs.declaration import Call, Environment
from turnax.envs.game import Game, demonstrators, rules
from turnax.envs.gym_view import GymView


def routes(with_gunners: bool) -> GymView:
    """With a metric for each kind of route. It is always evaluated on every enemy."""
    return GymView(_routes(with_gunners))


@functools.cache
def _routes(with_gunners: bool) -> Environment:
    env = dataclasses.replace(
        declare(Game()), verify=_verify_routes, demonstrators={"recruit": _recruit}
    )
    return env if with_gunners else env.only("train", env.tasks["train"].enemy != rules.GUNNER)


def _verify_routes(state: rules.State) -> tuple[jax.Array, dict[str, jax.Array]]:
    success, metrics = rules.verify(state)
    safe, enemy = success & (state.exposed_moves == 0), state.task.enemy
    return success, metrics | {
        "smoke_route": jnp.where(enemy == rules.RIFLEMAN, safe, jnp.nan),
        "dash": jnp.where(enemy == rules.RIFLEMAN, state.exposed_moves > 0, jnp.nan),
        "new_route": jnp.where(enemy == rules.GUNNER, safe, jnp.nan),
    }


def _recruit(state: rules.State, key: jax.Array) -> Call:
    """The expert, but in 30% of episodes it dashes where it would throw smoke."""
    call = demonstrators.expert(state, key)
    dashes = (call.tool == rules.SMOKE) & (
        jax.random.bernoulli(key, 0.3) | (state.exposed_moves > 0)
    )
    return call._replace(tool=jnp.where(dashes, rules.MOVE, call.tool))
