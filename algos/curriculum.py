"""The 75% rule: stop training on tasks that the policy already passes three times in four.

The published rule probes the whole pool before every step. Here the pass rates can also come from
the training rollouts, which cost nothing extra. Old evidence fades, which smooths the noise of
eight samples and lets a dropped task return once too little is known about it.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

# A task with less than one rollout's worth of evidence counts as never tried.
_MIN_TRIALS = 1.0
# Far below any Gumbel draw, so such a task only fills a batch that the others cannot.
_LAST_RESORT = -100.0


class CurriculumState(NamedTuple):
    """Faded counts for each task of the pool."""

    passes: jax.Array
    trials: jax.Array


def init_curriculum(num_tasks: int) -> CurriculumState:
    """A pool about which nothing is known."""
    return CurriculumState(jnp.zeros(num_tasks, jnp.float32), jnp.zeros(num_tasks, jnp.float32))


@jax.jit
def record_outcomes(
    state: CurriculumState,
    tasks: ArrayLike,
    success: ArrayLike,
    valid: ArrayLike = True,
    *,
    decay: ArrayLike = 0.98,
) -> CurriculumState:
    """Fades all evidence by `decay`, then adds the verifier's `[tasks, G]` verdicts."""
    success = jnp.asarray(success, bool)
    chex.assert_shape(success, (*jnp.shape(tasks), None))
    valid = jnp.broadcast_to(jnp.asarray(valid, bool), success.shape)
    return CurriculumState(
        passes=(state.passes * decay).at[tasks].add((success & valid).sum(-1)),
        trials=(state.trials * decay).at[tasks].add(valid.sum(-1)),
    )


@jax.jit
def classify_tasks(
    state: CurriculumState, *, low: ArrayLike = 0.2, high: ArrayLike = 0.75
) -> dict[str, jax.Array]:
    """Masks of the tasks that are `unknown`, `hard`, `in_band` and `mastered`."""
    known = state.trials >= _MIN_TRIALS
    # Fading rounds the two counts differently, and 6 of 8 must stay at 75% when it does.
    rate = state.passes / jnp.maximum(state.trials, _MIN_TRIALS) + 1e-5
    return {
        "unknown": ~known,
        "hard": known & (rate < low),
        "in_band": known & (rate >= low) & (rate < high),
        "mastered": known & (rate >= high),
    }


@jax.jit(static_argnames="size")
def select_tasks(
    state: CurriculumState,
    key: jax.Array,
    *,
    size: int,
    low: ArrayLike = 0.2,
    high: ArrayLike = 0.75,
    hard_weight: ArrayLike = 0.25,
    mastered_weight: ArrayLike = 0.0,
) -> jax.Array:
    """Draws `size` tasks, each at most once unless the pool is smaller than that.

    Tasks in the band and unknown ones have weight 1, those below it `hard_weight`, and mastered
    ones `mastered_weight`. Tasks of weight 0 are drawn only when no others are left.

    The published rule drops mastered tasks, and its probes show when one has been forgotten.
    Without probes nothing does, so give them a weight above 0.
    """
    kind = classify_tasks(state, low=low, high=high)
    weight = jnp.select([kind["mastered"], kind["hard"]], [mastered_weight, hard_weight], 1.0)
    score = jnp.maximum(jnp.log(weight), _LAST_RESORT) + jax.random.gumbel(key, weight.shape)
    return jnp.resize(jax.lax.top_k(score, min(size, score.size))[1], (size,))
