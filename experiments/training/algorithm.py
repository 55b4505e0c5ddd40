"""Builds an algorithm from the parts that a config names, and tries each before any training."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from turnax.algos.algorithms import Part
from turnax.algos.objectives import PolicyGradient, Preference
from turnax.algos.trajectory import Trajectory
from turnax.experiments.config.algorithms import find_part, part_options
from turnax.experiments.config.loading import with_secrets
from turnax.experiments.config.schema import AlgoConfig, RLConfig
from turnax.experiments.core import seeding
from turnax.experiments.core.errors import USER_CODE_ERRORS, UserError, describe
from turnax.experiments.core.plugins import is_plugin, parameters
from turnax.experiments.tasks.tokenized import Limits

_SAMPLE = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)


class OnlineAlgorithm:
    def __init__(self, config: AlgoConfig, rl: RLConfig, limits: Limits) -> None:
        group_size = rl.group_size
        self._config, self._group_size, self._shuffles = config, group_size, rl.shuffle_rewards
        if config.advantage == "analytic_passk" and config.options["k"] >= group_size:
            raise UserError(f"algo.k must be below rl.group_size ({group_size})")
        options = with_secrets(config.options, "algo")
        if config.reduction == "seq-mean-token-sum-norm" and options["norm_length"] is None:
            longest = min(limits.max_turns * limits.turn_tokens, limits.max_tokens)
            options["norm_length"] = float(longest)
        advantage = find_part("rl", "advantage", config.advantage)
        self._by_turn = next(iter(parameters(advantage)), None) == "turn_rewards"
        self._advantage = bind(advantage, options)
        loss = bind(find_part("rl", "loss", config.loss), options)
        reduction = bind(find_part("rl", "reduction", config.reduction), options)
        # A user's loss may have terms of its own, which no advantage scales and no clip stops.
        is_built_in = not is_plugin(str(config.loss))
        self.objective = PolicyGradient(
            loss, reduction, rl.kl_coef, rl.kl_estimator, measures_clipping=is_built_in
        )
        self.needs_every_row = rl.kl_coef > 0 or not is_built_in

        shape = (2, group_size, limits.max_turns) if self._by_turn else (2, group_size)
        if is_plugin(str(config.advantage)):
            self._estimate(np.resize(_SAMPLE, shape), np.ones(shape[:2], bool))
        with _trying("loss", config.loss, "an array with the shape of logp"):
            result = jax.eval_shape(lambda x: loss(x, x, x, mask=x > 0), _SAMPLE)
            _require(result.shape == _SAMPLE.shape)
        with _trying("reduction", config.reduction, "(total, count), both of them sums over rows"):
            if is_plugin(str(config.reduction)):
                _check_reduction(reduction)

    def advantages(self, episodes: Trajectory, seed: seeding.Seed = ()) -> np.ndarray:
        """One for each token, and 0 wherever the policy did not sample it."""
        episodes = _shuffle_rewards(episodes, seed) if self._shuffles else episodes
        rewards = episodes.rewards if self._by_turn else episodes.returns[:, None]
        if self._config.signal == "success":  # paid in the last turn
            last = np.minimum(episodes.num_turns, rewards.shape[1])[:, None] - 1
            rewards = (np.arange(rewards.shape[1]) == last) * episodes.success[:, None]
        valid = episodes.valid.reshape(-1, self._group_size)
        grouped = rewards.astype(np.float32).reshape(*valid.shape, -1)
        advantages = self._estimate(grouped if self._by_turn else grouped[..., 0], valid)
        turn = np.clip(episodes.turn, 0, rewards.shape[1] - 1)
        per_token = np.take_along_axis(advantages.reshape(rewards.shape), turn, axis=1)
        return np.where((episodes.turn >= 0) & episodes.valid[:, None], per_token, 0)

    def _estimate(self, rewards: np.ndarray, valid: np.ndarray) -> np.ndarray:
        if not is_plugin(str(self._config.advantage)):
            return np.asarray(_call(self._advantage, rewards, valid=valid))
        # A user's function runs as it is, so it may use NumPy. If it does not take `valid`, lost
        # rollouts still cannot move its baseline: they get the mean of the rest.
        kept = valid[..., None] if self._by_turn else valid
        mean = (rewards * kept).sum(1, keepdims=True) / np.maximum(kept.sum(1, keepdims=True), 1)
        with _trying("advantage", self._config.advantage, "an array with the shape of the rewards"):
            filled = np.where(kept, rewards, mean).astype(np.float32)
            advantages = np.asarray(self._advantage(filled, valid=valid), np.float32)
            _require(advantages.shape == rewards.shape)
        return advantages


def preference_objective(config: AlgoConfig) -> Preference:
    loss = bind(find_part("preference", "loss", config.loss), with_secrets(config.options, "algo"))
    with _trying("loss", config.loss, "one loss for each pair"):
        turn = np.zeros(_SAMPLE.shape, np.int32)
        _require(jax.eval_shape(loss, _SAMPLE, _SAMPLE, turn, turn).shape == _SAMPLE.shape[:1])
    return Preference(loss)


def bind(part: Part, options: dict[str, Any]) -> Callable[..., Any]:
    """The part with its options, as a pytree whose floats are traced and whose rest is static."""
    own = {key: options[key] for key in part_options(part) if key in options}
    traced = {key: value for key, value in own.items() if isinstance(value, float)}
    static = {key: value for key, value in own.items() if key not in traced}
    return jax.tree_util.Partial(_with_static(part, json.dumps(static)), **traced)


@functools.cache  # an equal function must be the same object, or it would compile again
def _with_static(part: Part, static: str) -> Part:
    def call(*args: Any, **offered: Any) -> Any:
        taken = {key: value for key, value in offered.items() if key in parameters(part)}
        return part(*args, **json.loads(static), **taken)

    return call


def _shuffle_rewards(episodes: Trajectory, seed: seeding.Seed) -> Trajectory:
    """The control: each episode is scored as another one of the batch was."""
    source = np.arange(len(episodes.task))
    source[episodes.valid] = seeding.generator(*seed, "shuffle").permutation(source[episodes.valid])
    return episodes._replace(rewards=episodes.rewards[source], success=episodes.success[source])


@jax.jit
def _call(function: Callable[..., jax.Array], *args: Any, **kwargs: Any) -> jax.Array:
    return function(*args, **kwargs)


def _check_reduction(reduction: Callable[..., Any]) -> None:
    """Were it not a sum over rows, micro-batches and devices would change the gradient."""
    run, mask = jax.jit(reduction), _SAMPLE > -0.5
    whole, first = run(_SAMPLE, mask), np.arange(len(mask))[:, None] < 1
    _require(isinstance(whole, tuple) and np.shape(whole) == (2,))
    in_parts = np.add(run(_SAMPLE, mask & first), run(_SAMPLE, mask & ~first))
    _require(np.allclose(in_parts, whole, atol=1e-4))
    _require(run(0 * _SAMPLE, mask)[1] == whole[1])


class _WrongResult(Exception):
    pass


def _require(holds: bool) -> None:
    if not holds:
        raise _WrongResult


@contextlib.contextmanager
def _trying(kind: str, name: str | None, wanted: str) -> Iterator[None]:
    try:
        yield
    except _WrongResult:
        raise UserError(f"the {kind} {name} must return {wanted}") from None
    except USER_CODE_ERRORS as error:
        raise UserError(f"the {kind} {name} failed: {describe(error)}") from error
