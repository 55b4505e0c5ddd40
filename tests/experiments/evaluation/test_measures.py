import itertools

import numpy as np
import pytest

from turnax.algos.trajectory import End
from turnax.experiments.config.schema import ChecklistConfig, Threshold
from turnax.experiments.core import statistics
from turnax.experiments.core.statistics import Ratio, pass_at_k
from turnax.experiments.evaluation.actions import difference
from turnax.experiments.evaluation.checklist import rewording
from turnax.experiments.evaluation.checklist.entries import checklist
from turnax.experiments.evaluation.checklist.gate import judge
from turnax.experiments.evaluation.evaluator import Evaluator
from turnax.experiments.rollout.failures import failure_shares, fitting_signal
from turnax.experiments.rollout.outcomes import Outcomes
from turnax.experiments.runs.formatting import format_entry


def outcomes(success, lost=False, **metrics):
    success = np.array(success, bool)
    ones, end = np.ones(success.shape), np.where(lost, End.ENV_ERROR, End.FINISHED)
    metrics = {name: ones * value for name, value in metrics.items()}
    counts = 4 * ones, ones, ones, np.nan * ones, 0 * ones
    return Outcomes(
        success, ones * end, *counts, metrics, ones * end == End.FINISHED, np.nan * ones, 0 * ones
    )


class Given(Evaluator):
    def __init__(self, held_out):
        self.held_out = held_out


def entries(given):
    config = ChecklistConfig()
    areas = checklist(Given(given), config, config.areas).values()
    return {name: entry for area in areas for name, entry in area.items()}


@pytest.mark.parametrize("k", range(1, 7))
def test_pass_at_k_is_the_mean_over_every_subset(k):
    naive = [
        np.mean([any(subset) for subset in itertools.combinations(np.arange(6) < c, k)])
        for c in range(7)
    ]
    np.testing.assert_allclose(pass_at_k(np.full(7, 6), np.arange(7), k), naive)


def test_intervals_cover_the_truth_though_a_tasks_turns_go_together():
    rng, covered = np.random.default_rng(0), []
    for _ in range(600):
        turns, habit = rng.integers(1, 12, 80), rng.beta(0.4, 1.6, 80)
        errors, fewer = rng.binomial(turns, habit), rng.binomial(turns, habit / 2)
        cost, success = rng.exponential(6, 80), rng.random(80) < 0.5
        estimates = [
            (statistics.share(Ratio(errors, turns)), 0.2),
            (statistics.amount(Ratio(cost, 1.0 * success)), 12),
            (statistics.change(Ratio(errors, turns), Ratio(fewer, turns)), -0.1),
        ]
        covered.append([e.low <= truth <= e.high for e, truth in estimates])
    share, amount, change = np.mean(covered, 0)
    assert share >= 0.95
    assert 0.92 < amount < 0.98
    assert 0.91 < change < 0.98


def test_never_seen_is_not_proved_impossible():
    entry = entries(outcomes([[1]] * 50, unconfirmed_writes=0))["unconfirmed_changes"]
    assert format_entry(entry) == "0.0% [0.0, 7.1]"


def test_an_environment_that_reports_nothing_gives_not_measured_and_never_0():
    found = entries(outcomes([[1], [0]]))
    measured = {name for name, entry in found.items() if entry["value"] is not None}
    assert measured == {"success", "tokens_per_success", "input_tokens_per_success"}
    assert {format_entry(found[name]) for name in found.keys() - measured} == {"not measured"}
    assert entries(outcomes([[0], [0]]))["tokens_per_success"]["value"] is None


def test_lost_and_silent_episodes_are_left_out():
    given = outcomes([[1], [0], [0]], [[0], [1], [0]], bad_arguments=[[1], [4], [np.nan]])
    found = entries(given)
    assert (found["success"]["value"], found["bad_arguments"]["value"]) == (0.5, 0.25)


@pytest.mark.parametrize(
    ("success", "valid_calls", "signal"),
    [
        ([[0, 0], [0, 1]], 0.2, "SFT"),
        ([[0, 1], [1, 0], [1, 1]], 1, "preferences"),
        ([[0, 0], [0, 1]], 0.9, "RL"),
        ([[1, 1]], 1, None),
    ],
)
def test_the_signal_that_fits(success, valid_calls, signal):
    advice = fitting_signal(failure_shares(outcomes(success, valid_calls=valid_calls)))
    assert (advice and advice["signal"]) == signal


@pytest.mark.parametrize(
    ("name", "threshold", "passes"),
    [
        ("success", {"min": 0.9}, True),
        ("success", {"min": 0.9, "confident": True}, False),
        ("success", {"min": 0.7, "confident": True}, True),
        ("success", {"max": 0.8}, False),
        ("unconfirmed_changes", {"max": 0}, True),
        ("leaked_fields", {"max": 1}, False),
        ("field/absent", {"min": 0}, False),
    ],
)
def test_the_gate(name, threshold, passes):
    found = entries(outcomes([[1]] * 45 + [[0]] * 5, unconfirmed_writes=0))
    assert judge({name: Threshold(**threshold)}, {"all": found}, 0, 0)["passed"] == passes


def test_lost_episodes_fail_the_gate_unless_they_are_allowed():
    found = {"all": entries(outcomes([[1]] * 5))}
    verdicts = [judge({"success": Threshold(min=0.9)}, found, 0.1, most) for most in (0, 0.1)]
    assert [list(verdict["failures"]) for verdict in verdicts] == [["lost_episodes"], []]


def test_a_lead_is_over_the_tasks_that_both_kept_and_no_change_is_no_proof():
    whole, lossy = outcomes([[1], [0]] * 10), outcomes([[1], [0]] * 10, [[0], [1]] * 10)
    found = checklist(Given(whole), ChecklistConfig(), ["success"], Given(lossy))
    lead = found["success"]["success"]["lead"]
    assert [lead[name] for name in ("value", "tasks", "lost_episodes")] == [0, 10, 10]
    assert -lead["low"] == lead["high"] > 0.25


def test_a_measure_with_episodes_of_its_own_cannot_pass_on_a_remnant():
    class Lossy(Given):
        def sampled(self):
            return outcomes([[1, 1]] * 5, lost=[[False, True]] * 5)

    found = checklist(Lossy(outcomes([[1]] * 5)), ChecklistConfig(), ["success"])
    assert format_entry(found["success"]["pass@1"]).endswith("(5 of 10 episodes lost)")
    verdicts = (judge({"pass@1": Threshold(min=0.9)}, found, 0, most) for most in (0, 0.5))
    assert [verdict["passed"] for verdict in verdicts] == [False, True]


def test_a_field_is_wrong_without_an_answer():
    given = outcomes([[1], [0]], answered=[[1], [0]], **{"right/check": [[1], [np.nan]]})
    assert entries(given)["field/check"]["value"] == 0.5


@pytest.mark.parametrize(
    ("text", "reordered", "reworded"),
    [
        (
            "ally_hp: 5\nitem: none\n",
            "item: none\nally_hp: 5\n",
            "The ally hp is 5. The item is none.",
        ),
        ('[{"a": 1, "b": "x"}]', '[{"b": "x", "a": 1}]', 'Item 1: The a is 1. The b is "x".'),
        *((text, text, text) for text in ["", "3", "[]", "Prose.\nnote: here", "[" * 5000]),
    ],
    ids=range(7),
)
def test_rewording(text, reordered, reworded):
    assert (rewording.reordered(text), rewording.reworded(text)) == (reordered, reworded)


@pytest.mark.parametrize(
    ("proposed", "kind"),
    [
        ('<tool_call>{"arguments": {"y": 2, "x": "A"}, "name": "f"}</tool_call>', None),
        ('{"name": "f", "arguments": {"x": "a", "y": 2}}', "arguments"),
        ('{"name": "g", "arguments": {"x": "A", "y": 2}}', "tool"),
        ("<final_output>{}</final_output>", "kind"),
        ("f", "kind"),
    ],
)
def test_a_call_is_compared_by_what_it_does(proposed, kind):
    assert difference('{"name": "f", "arguments": {"x": "A", "y": 2}}', proposed) == kind
