import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from turnax import algos


def one_turn(rewards, **options):
    return algos.turn_advantages(jnp.asarray(rewards)[..., None], **options)[..., 0]


ESTIMATORS = [
    algos.grpo_advantages,
    algos.rloo_advantages,
    algos.passk_advantages,
    algos.analytic_passk_advantages,
    one_turn,
]
each_estimator = pytest.mark.parametrize("estimator", ESTIMATORS)


@each_estimator
@pytest.mark.parametrize("size", [1, 3, 8])
def test_equal_float32_rewards_give_exactly_zero(estimator, size):
    values = np.random.default_rng(0).normal(size=(200, 1)) * np.logspace(-3, 6, 200)[:, None]
    rewards = np.repeat(np.float32([[0.7], *values]), size, axis=1)
    assert not np.any(estimator(rewards))


@pytest.mark.parametrize("gap", [1e-7, 1e-3, 1e6])
def test_a_seven_to_one_split_stays_bounded(gap):
    advantages = algos.grpo_advantages(np.float32([[0.7] * 7 + [0.7 + gap]]))
    assert 0 < advantages[0, 7] <= 7 / np.sqrt(8) + 1e-5


@each_estimator
def test_lost_rollouts_are_as_if_they_had_not_been_played(estimator):
    rewards = np.float32([[1, np.nan, 0, 3, 1e9], [5, 1, 2, 3, 4]])
    valid = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0]], bool)
    advantages = np.asarray(estimator(rewards, valid=valid))
    np.testing.assert_allclose(advantages[valid], estimator(rewards[valid][None])[0], rtol=1e-6)
    assert not advantages[~valid].any()


@each_estimator
def test_permuting_a_group_permutes_its_advantages(estimator):
    rng = np.random.default_rng(1)
    rewards, order = rng.normal(size=(20, 8)).astype(np.float32), rng.permutation(8)
    np.testing.assert_allclose(
        estimator(rewards[:, order]), estimator(rewards)[:, order], atol=1e-5
    )


@each_estimator
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_keeps_the_dtype(estimator, dtype):
    assert estimator(jnp.array([[0, 1, 1]], dtype)).dtype == dtype


@each_estimator
def test_refuses_rewards_without_a_group_axis(estimator):
    with pytest.raises(AssertionError, match="rank"):
        estimator(np.ones(8))


@pytest.mark.parametrize("k", [1, 2, 4, 6])
def test_analytic_passk_is_the_mean_over_every_subset_that_holds_the_rollout(k):
    rewards = np.tril(np.ones((6, 6), np.float32), -1)
    subsets = list(itertools.combinations(range(6), k))
    for group, actual in zip(rewards, algos.analytic_passk_advantages(rewards, k=k), strict=True):
        passed = np.array([group[list(subset)].max() for subset in subsets])
        scores = (passed - passed.mean()) / (passed.std() + 1e-6)
        expected = [scores[[i in subset for subset in subsets]].mean() for i in range(6)]
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_process_reward_credits_its_own_turn_and_those_before_it_only():
    rewards = np.float32([[[0, 0.5, 0, 1], [0, 0, 0, 1]]])
    advantages = algos.turn_advantages(rewards, gamma=0.5, normalize_std=False)
    np.testing.assert_allclose(advantages[0], [[0.125, 0.25, 0, 0], [-0.125, -0.25, 0, 0]])


def test_undiscounted_turn_advantages_start_at_grpos():
    rewards = np.random.default_rng(0).normal(size=(3, 8, 5)).astype(np.float32)
    first = algos.turn_advantages(rewards, gamma=1.0, eps=1e-6)[..., 0]
    np.testing.assert_allclose(first, algos.grpo_advantages(rewards.sum(-1)), atol=1e-5)


def naive_gigpo(rewards, states, gamma, step_weight, normalize_std, weight_by_turns):
    def relative(value, peers):
        spread = np.std(peers, ddof=1) + 1e-6 if normalize_std and len(peers) > 1 else 1
        return (value - np.mean(peers)) / spread

    result = np.zeros(rewards.shape)
    for g, i, t in np.argwhere(states >= 0):
        own, turns = rewards[g] * (states[g] >= 0), (states[g] >= 0).sum(-1)
        totals = np.repeat(own.sum(-1), turns if weight_by_turns else turns > 0)

        def to_go(j, u, own=own):
            return own[j, u:] @ gamma ** np.arange(own.shape[1] - u)

        peers = [to_go(j, u) for j, u in np.argwhere(states[g] == states[g, i, t])]
        result[g, i, t] = relative(own[i].sum(), totals) + step_weight * relative(
            to_go(i, t), peers
        )
    return result


@pytest.mark.parametrize("seed", range(8))
def test_gigpo_equals_a_naive_version_whatever_the_labels_and_the_padding(seed):
    rng = np.random.default_rng(seed)
    live = np.arange(6) < rng.integers(7, size=(3, 5, 1))
    states = np.where(live, rng.choice([0, 7, 2**30, 123], live.shape), -1)
    rewards = rng.normal(size=live.shape).astype(np.float32)
    options = dict(gamma=0.8, step_weight=0.6, normalize_std=seed % 2, weight_by_turns=seed // 4)  # noqa: C408
    actual = algos.gigpo_advantages(np.where(live, rewards, np.nan), states, **options)
    np.testing.assert_allclose(actual, naive_gigpo(rewards, states, **options), atol=2e-4)


def test_equal_episodes_get_exactly_zero_from_gigpo_and_from_whitening():
    rewards, states = (
        np.tile(np.float32([0.1, 0.7, 0.3]), (2, 7, 1)),
        np.tile(np.arange(3), (2, 7, 1)),
    )
    for weight_by_turns in (False, True):
        assert not algos.gigpo_advantages(rewards, states, weight_by_turns=weight_by_turns).any()
    assert not algos.whiten(np.full((3, 7), 0.7, np.float32), np.ones((3, 7), bool)).any()
    assert not algos.whiten(np.full((1, 2), np.nan), np.zeros((1, 2), bool)).any()


def test_gae_skips_what_is_off_the_mask():
    rewards, values = np.random.default_rng(0).normal(size=(2, 1, 5))
    mask = np.array([[0, 1, 0, 0, 1, 1, 0, 1, 1, 0]], bool)
    spread = np.full((2, 1, 10), np.nan)
    spread[:, mask] = rewards[0], values[0]
    dense = algos.gae_advantages(rewards, values, np.ones((1, 5), bool), gamma=0.9, lam=0.7)
    for actual, expected in zip(
        algos.gae_advantages(*spread, mask, gamma=0.9, lam=0.7), dense, strict=True
    ):
        np.testing.assert_allclose(actual[mask], expected[0], rtol=1e-6)
        assert not actual[~mask].any()
