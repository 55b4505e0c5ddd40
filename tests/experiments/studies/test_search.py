"""The search, on scores that are known functions of the setting."""

import dataclasses
import math

import numpy as np
import pytest

from turnax.experiments.studies.sweeps.search import Search, Trial, first_settings
from turnax.experiments.studies.sweeps.tuning import next_round, stays_collapsed

START = 0.2


def hill(peak, width=0.5):
    """Nothing is learned over three times `width` decades from the peak."""
    return lambda x: START + 0.7 * math.exp(-((math.log10(x / peak) / width) ** 2))


def tune(grid, *scores, budget=12, noise=0.0, seed=0, allowed=lambda _: True):
    rng = np.random.default_rng(seed)
    searches = {i: Search(grid, (), allowed, True) for i in range(len(scores))}
    todo = dict.fromkeys(searches, first_settings(grid, budget))
    while any(todo.values()):
        for i, settings in todo.items():
            new = [
                Trial(x, [] if y is None else [*rng.normal(y, noise, 3)], [START] * 3)
                for x in settings
                for y in [scores[i](*x.values())]
            ]
            searches[i] = dataclasses.replace(searches[i], trials=(*searches[i].trials, *new))
        todo = next_round(searches, budget)
    return list(searches.values())


def tried(search, key="x"):
    return [trial.setting[key] for trial in search.trials]


def test_a_best_value_inside_the_list_ends_the_search():
    (search,) = tune({"x": [3e-4, 1e-3, 3e-3]}, hill(1e-3))
    assert (tried(search), search.best.setting) == ([3e-4, 1e-3, 3e-3], {"x": 1e-3})
    assert (search.edges(), search.learns) == ([], True)


@pytest.mark.parametrize("factor", [1 / 100, 1 / 30, 1 / 3, 3, 30, 100])
def test_it_finds_a_peak_far_outside_the_list_through_noise(factor):
    for seed in range(30):
        grid = {"x": [3e-4 * factor, 1e-3 * factor, 3e-3 * factor]}
        (search,) = tune(grid, hill(1e-3), noise=0.02, seed=seed)
        assert 3e-4 < search.best.setting["x"] < 3e-3
        assert len(search.trials) <= 12
        assert not search.edges()


def test_methods_get_equal_trials_and_none_comes_twice():
    near, far = tune({"x": [3e-4, 1e-3, 3e-3]}, hill(1e-3), hill(3e-2))
    assert len({*tried(near)}) == len(near.trials) == len(far.trials) > 3
    assert (near.best.setting["x"], far.best.setting["x"]) == (1e-3, 0.03)


def test_the_budget_leaves_an_edge_that_is_reported():
    (search,) = tune({"x": [1e-3, 3e-3]}, lambda x: START + x**0.2, budget=4)
    assert (tried(search), search.edges()) == ([1e-3, 3e-3, 9e-3, 0.03], ["x"])


def test_when_nothing_learns_it_goes_both_ways_but_not_into_a_collapse():
    (flat,) = tune({"x": [1.0, 3.0]}, lambda _: START, budget=6)
    assert (min(tried(flat)), max(tried(flat)), flat.learns) == (0.09, 30, False)
    (cliff,) = tune({"x": [1.0, 3.0, 10.0]}, lambda x: START * (x < 5), budget=6)
    assert max(tried(cliff)) == 10


@pytest.mark.parametrize("values", [3, 5])
def test_two_keys_whether_or_not_the_whole_grid_fits(values):
    grid = {"x": [10.0**-i for i in range(values)], "y": [10.0**i for i in range(values)]}
    (search,) = tune(grid, lambda x, y: hill(0.01, 2)(x) * hill(10, 2)(y), budget=16)
    assert (search.best.setting, search.edges()) == ({"x": 0.01, "y": 10}, [])


@pytest.mark.parametrize(
    ("values", "score", "allowed", "best", "edges"),
    [
        ([0.0, 0.1, 0.3], lambda x: 0.9 - x, lambda _: True, 0, []),
        ([0.5, 0.7, 0.9], lambda x: x, lambda s: s["x"] <= 1, 1, []),
        ([0.9, 0.99], lambda x: 0.9 - abs(x - 0.997), lambda s: s["x"] < 1, 0.997, []),
        ([2, 4], lambda x: 0.9 / x, lambda s: s["x"] > 0, 1, []),
        ([2, 4], lambda x: 0.5 + x / 1000, lambda _: True, 16, ["x"]),
        ([-1.0, 0.0], lambda x: 0.9 - abs(x + 3) / 10, lambda _: True, -3, []),
        (["a", "b"], lambda x: 0.4 + 0.3 * (x == "b"), lambda _: True, "b", []),
        ([None, 0.1], lambda x: 0.9 if x is None else 0.5, lambda _: True, None, []),
        ([False, True], lambda x: 0.4 + x / 2, lambda _: True, True, []),
    ],
)
def test_each_kind_of_value_stops_at_its_limit(values, score, allowed, best, edges):
    (search,) = tune({"x": values}, score, allowed=allowed)
    assert (search.best.setting["x"], search.edges()) == (best, edges)
    assert all(allowed(trial.setting) for trial in search.trials)


def test_a_tie_goes_to_the_middle_and_a_failure_ranks_last():
    (tied,) = tune({"x": [1.0, 3.0, 10.0]}, lambda _: 1.0)
    assert (tied.best.setting["x"], len(tied.trials)) == (3, 3)
    (failing,) = tune({"x": [1.0, 3.0]}, lambda x: None if x > 10 else 0.5 + x / 100)
    assert (failing.best.setting["x"], failing.edges()) == (9, [])
    (hopeless,) = tune({"x": [1.0, 3.0]}, lambda _: None)
    assert (len(hopeless.trials), hopeless.best.scores) == (2, [])


@pytest.mark.parametrize(("steps", "counts"), [([], False), ([2, 3], False), ([2, 6], True)])
def test_a_dip_is_a_collapse_only_if_it_lasts_into_the_second_half(steps, counts):
    rows = [{"step": step, "alarm/collapse": int(step in steps)} for step in range(11)]
    assert stays_collapsed(rows) == counts


def test_a_setting_that_collapsed_on_a_seed_loses_whatever_its_mean():
    steady = Trial({"x": 1.0}, [0.5] * 3, [START] * 3)
    risky = Trial({"x": 3.0}, [0.9, 0.9, 0.3], [START] * 3, has_collapsed=True)
    failed = Trial({"x": 9.0}, [], [])
    grid = {"x": [1.0, 3.0, 9.0]}
    assert Search(grid, (steady, risky, failed), lambda _: True, True).best == steady
    assert Search(grid, (risky, failed), lambda _: True, True).best == risky
