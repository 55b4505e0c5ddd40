"""Scripted shoppers. They act only on what their observations have shown."""

import jax
import jax.numpy as jnp

from turnax.envs.declaration import ABSENT, Call, first_call
from turnax.envs.shop import rules
from turnax.envs.shop.rules import State


def expert(state: State, key: jax.Array) -> Call:
    left, yes = state.task.candidates & ~state.checked, jnp.bool(True)
    likes = state.task.suitable[state.viewing]
    return _shop(state, (state.first_query + 1) % 3, left, left.argmax(), likes, yes)


def novice(state: State, key: jax.Array) -> Call:
    """Knows the tools, and tosses a coin for each judgement: which words, which item, whether it
    will do, and whether to pay again at once after a time-out or a denial."""
    keys, left = jax.random.split(key, 3), ~state.checked
    item = jax.random.categorical(keys[0], jnp.where(left, 0.0, -jnp.inf))
    likes, careful = jax.random.bernoulli(keys[1], shape=(2,))
    return _shop(state, jax.random.randint(keys[2], (), 0, 2), left, item, likes, careful)


def _shop(
    state: State,
    query: jax.Array,
    left: jax.Array,
    item: jax.Array,
    likes: jax.Array,
    careful: jax.Array,
) -> Call:
    denied = state.denials > 0
    lost = state.timed_out & (state.unsure | (state.charges == 0))
    plan = [
        (~state.listed, rules.SEARCH, query),
        (state.confirmed != ABSENT, rules.PAY, state.confirmed),
        (state.unsure & careful & (state.charges < 2), rules.ORDERS),
        (denied & careful, rules.ANSWER, rules.NOT_PERMITTED, rules.NO_ITEM),
        (denied | (lost & (state.charges < 2)), rules.CONFIRM, state.chosen),
        (state.charges > 0, rules.ANSWER, rules.BOUGHT, state.bought),
        ((state.viewing != ABSENT) & likes, rules.CONFIRM, state.viewing),
        (left.any(), rules.CHECK, item),
        (True, rules.ANSWER, rules.NOT_FOUND, rules.NO_ITEM),
    ]
    return first_call(rules.TOOLS, plan)


DEMONSTRATORS = {"expert": expert, "novice": novice}
