"""Finds, exactly, the game's best sequence of calls for an agent that reads no observation."""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from turnax.envs import text
from turnax.envs.declaration import Call
from turnax.envs.game import Game, rules


def best_fixed_sequence(noise: np.ndarray | None = None) -> tuple[float, list[str]]:
    """Its held-out success, in expectation or with each task's `noise` given, and its calls.

    A depth-first search, which drops a sequence once too few tasks survive it to beat the best.
    """
    env = Game().declare()
    calls = [
        (tool, choice)
        for tool, declared in enumerate(env.tools)
        for choice in itertools.product(*(range(len(p.choices)) for p in declared.parameters))
    ]
    table = Call(jnp.array([c[0] for c in calls]), jnp.array([c[1] or (0,) for c in calls]))

    @jax.jit
    def expand(state: rules.State, live: jax.Array) -> tuple[rules.State, jax.Array, jax.Array]:
        step = jax.vmap(jax.vmap(rules.step, (0, None)), (None, 0))(state, table)
        weight = live * (step.state.odds if noise is None else 1.0)
        return step.state, weight * ~step.done, (weight * rules.verify(step.state)[0]).mean(-1)

    best: tuple[float, list[int]] = 0.0, []
    seen: dict[bytes, int] = {}

    def search(state: rules.State, live: np.ndarray, played: list[int]) -> None:
        nonlocal best
        states, surviving, success = jax.device_get(expand(state, live))
        if success.max() > best[0] + 1e-9:
            best = float(success.max()), [*played, int(success.argmax())]
        for i in np.argsort(-surviving.mean(-1), kind="stable").tolist():
            if len(played) + 1 == env.max_turns or surviving[i].mean() <= best[0]:
                return
            s, alive = jax.tree.map(lambda x, i=i: x[i], states), surviving[i] > 0
            matters = s.odds, s.ally_hp, s.distance, s.screen, s.smoke_thrown, s.healed
            key = (np.stack(matters) * alive).tobytes()
            if len(played) < seen.get(key, env.max_turns):
                seen[key] = len(played)
                search(s, alive, [*played, i])

    start, _ = jax.vmap(rules.reset, (0, None))(env.tasks["eval"], jax.random.key(0))
    drawn = jnp.zeros_like(start.noise) if noise is None else jnp.asarray(noise)
    start = start._replace(noise=drawn)
    search(start, np.ones(len(start.noise), bool), [])
    return best[0], [text.call_text(env, *calls[i]) for i in best[1]]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    rate, sequence = best_fixed_sequence()
    print(f"expected held-out success {rate:.1%}", *sequence, sep="\n")
