import jax
import numpy as np
import pytest

from turnax.algos import init_curriculum, record_outcomes, select_tasks
from turnax.algos.curriculum import classify_tasks


def pool(passes_of_eight):
    success = np.arange(8) < np.array(passes_of_eight)[:, None]
    return record_outcomes(init_curriculum(len(success)), np.arange(len(success)), success)


def draws(state, size, times=2000):
    keys = jax.random.split(jax.random.key(0), times)
    return np.asarray(jax.vmap(lambda key: select_tasks(state, key, size=size))(keys))


def idle(state):
    return record_outcomes(state, np.zeros(1, int), np.zeros((1, 8), bool), valid=False)


def test_six_of_eight_is_dropped_and_the_band_is_preferred():
    share = np.bincount(draws(pool([0, 1, 2, 5, 6, 8]), 1).ravel(), minlength=6) / 2000
    np.testing.assert_allclose(share[:4], [0.1, 0.1, 0.4, 0.4], atol=0.03)
    assert not share[4:].any()


@pytest.mark.parametrize("passes", [0, 8])
def test_a_pool_that_is_all_hard_or_all_easy_still_gives_a_batch(passes):
    batches = draws(pool([passes] * 10), 4, times=50)
    assert all(len(set(batch)) == 4 for batch in batches.tolist())
    assert set(batches.ravel()) == set(range(10))


def test_a_pool_smaller_than_the_batch_repeats():
    assert sorted(draws(pool([4, 4]), 4, times=1)[0]) == [0, 0, 1, 1]


def test_a_mastered_task_stays_out_while_its_evidence_lasts_and_then_returns():
    state = pool([6, 4])
    for _ in range(100):
        state = idle(state)
        assert classify_tasks(state)["mastered"][0]
    for _ in range(5):
        state = idle(state)
    assert 0 in draws(state, 1, times=20)


def test_one_lucky_group_does_not_drop_a_task_with_a_history():
    state = record_outcomes(pool([4]), np.array([0]), np.arange(8)[None] < 7)
    assert classify_tasks(state)["in_band"][0]


def test_lost_rollouts_are_no_evidence():
    success = np.arange(8)[None] < 2
    state = record_outcomes(init_curriculum(1), np.array([0]), success, valid=success)
    assert (state.passes[0], state.trials[0]) == (2, 2)


def test_a_pool_of_a_million_finds_the_few_tasks_that_are_not_mastered():
    tasks = np.arange(1_000_000)
    wanted = np.random.default_rng(0).choice(tasks, 128, replace=False)
    success = np.ones((len(tasks), 2), bool)
    success[wanted, 0] = False
    state = record_outcomes(init_curriculum(len(tasks)), tasks, success)
    assert set(select_tasks(state, jax.random.key(0), size=128).tolist()) == set(wanted.tolist())
