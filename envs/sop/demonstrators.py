"""Scripted clerks."""

import jax
import jax.numpy as jnp

from turnax.envs.declaration import Call, first_call
from turnax.envs.sop import rules
from turnax.envs.sop.rules import State


def expert(state: State, key: jax.Array) -> Call:
    return _look_up_and_answer(state, state.task.label)


def novice(state: State, key: jax.Array) -> Call:
    """Makes the look-ups and names the customer, but guesses the five decisions."""
    sizes = jnp.array([len(p.choices) for p in rules.DECISION])
    guess = jax.random.randint(key, sizes.shape, 0, sizes)
    return _look_up_and_answer(state, guess.at[0].set(state.task.label[0]))


def _look_up_and_answer(state: State, answer: jax.Array) -> Call:
    look_ups = [(~state.seen[tool], tool, state.task.ids[tool]) for tool in range(3)]
    return first_call(rules.TOOLS, [*look_ups, (True, rules.ANSWER, *answer)])


DEMONSTRATORS = {"expert": expert, "novice": novice}
