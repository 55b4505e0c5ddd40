"""Scripted operators. They act only on what their observations have shown."""

import jax
import jax.numpy as jnp

from turnax.envs.declaration import ABSENT, Call, first_call
from turnax.envs.ops import rules
from turnax.envs.ops.rules import State


def expert(state: State, key: jax.Array) -> Call:
    """Verifies after each warning, and before it answers."""
    return _operate(state, state.warned | state.finished)


def novice(state: State, key: jax.Array) -> Call:
    """Knows the fixes and the repairs, but rarely verifies, even where the expert would."""
    chance = jnp.where(state.warned | state.finished, 0.15, 0.02)
    return _operate(state, jax.random.bernoulli(key, chance))


def _operate(state: State, verifies: jax.Array) -> Call:
    plan = [
        (state.inspected != ABSENT, rules.REPAIR, state.inspected),
        (state.known_damaged, rules.INSPECT),
        (verifies & ~state.verified, rules.VERIFY),
        (~state.finished, rules.FIX, state.alert),
        (True, rules.ANSWER, state.task.cause),
    ]
    return first_call(rules.TOOLS, plan)


DEMONSTRATORS = {"expert": expert, "novice": novice}
