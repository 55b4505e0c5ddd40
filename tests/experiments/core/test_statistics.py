import numpy as np
import pytest
from scipy import stats

from turnax.experiments.core.statistics import Ratio, amount, change, paired_gain, wilson
from turnax.scripts.measure_coverage import CHANGES, gain_coverage


@pytest.mark.parametrize("passed", [0, 3, 40])
def test_wilson_matches_scipy(passed):
    expected = stats.binomtest(passed, 40).proportion_ci(method="wilson")
    np.testing.assert_allclose(wilson(passed / 40, 40), expected, atol=1e-12)


def test_the_paired_gain_is_bonett_and_prices_and_leaves_out_lost_tasks():
    before, after = np.random.default_rng(0).integers(2, size=(2, 50)).astype(float)
    won, lost = ((np.sum(sign * (after - before) > 0) + 1) / 52 for sign in (1, -1))
    half = stats.t.ppf(0.975, 51) * np.sqrt((won + lost - (won - lost) ** 2) / 52)
    expected = (after - before).mean(), won - lost - half, won - lost + half
    np.testing.assert_allclose(
        paired_gain(np.append(before, np.nan), np.append(after, 1)), expected
    )


@pytest.mark.parametrize(("before", "after"), [(0, 1), (1, 0), (1, 1), (0.25, 0.75)])
def test_tasks_that_all_change_alike_still_give_an_interval(before, after):
    gain, low, high = paired_gain(np.full(8, before), np.full(8, after))
    assert -1 <= low <= gain == after - before <= high <= 1
    assert high - low > 0.3


def test_an_amount_that_never_varies_has_no_interval():
    five, six = (Ratio(np.full(8, x), np.ones(8)) for x in (5.0, 6.0))
    assert (amount(five)[:3], change(five, six)[:3]) == ((5, None, None), (1, None, None))


@pytest.mark.parametrize("tasks", [2, 5, 16, 64])
def test_gains_cover_the_truth(tasks):
    assert min(gain_coverage(chances, tasks, 500) for chances in CHANGES.values()) > 0.92
