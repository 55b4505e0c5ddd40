import numpy as np
import pytest

from turnax.experiments.rollout.failures import fitting_signal
from turnax.experiments.runs.alarms import AlarmMonitor


def evaluations(reward, success, partial=None, trained=None, tasks=256):
    return [
        {
            "stage": "rl",
            "step": 10 * i,
            "monitor/reward/mean": reward[i],
            "monitor/reward/std": 0.4,
            "monitor/success": (trained or success)[i],
            "monitor/tasks": tasks // 2,
            "eval/success": success[i],
            "eval/metrics/parts_right": partial and partial[i],
            "eval/parts_right_std": 0.4,
            "eval/tasks": tasks,
            "eval/turns/mean": 5.0,
        }
        for i in range(len(reward))
    ]


def batches(passed, failed, mixed=0.0, valid_mean=0.5, steps=6, **more):
    row = {
        "analysis/no_signal_groups": passed + failed + mixed,
        "analysis/all_pass_groups": passed,
        "analysis/all_fail_groups": failed,
        "rollout/success": passed + (1 - passed - failed) / 2,
        "rollout/reward/mean": 0.4,
        "rollout/reward/valid_mean": valid_mean,
    }
    return [{"stage": "rl", "step": step} | row | more for step in range(1, steps + 1)]


def flags(rows, name):
    watch = AlarmMonitor()
    return [watch.see(row)[f"alarm/{name}"] for row in rows]


RISING = [0.1, 0.5, 0.7, 0.9]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (evaluations(RISING, [0.3, 0.1, 0.0, 0.0]), [0, 1, 1, 1]),
        (evaluations(RISING, [0.3, 0.3, 0.31, 0.3]), [0, 0, 1, 1]),
        (evaluations(RISING, [0.1, 0.5, 0.8, 0.5]), [0, 0, 0, 1]),
        (evaluations(RISING, [0.3, 0.1, 0.6, 0.8]), [0, 1, 0, 0]),
        (evaluations(RISING, RISING), [0] * 4),
        (evaluations(RISING, [0.97] * 4), [0] * 4),
        (evaluations(RISING, [0.0] * 4, partial=RISING), [0] * 4),
        (evaluations(RISING, [0.0] * 4, partial=[0.5, 0.55, 0.6, 0.6]), [0, 0, 1, 1]),
        (evaluations(RISING, [0.06, 0.0, 0.0, 0.0], partial=RISING), [0] * 4),
        (evaluations(RISING, [0.3, 0.3, 0.3, 0.0], partial=RISING), [0, 0, 0, 1]),
        (evaluations(RISING, [1.0, 1.0, 0.99, 0.91]), [0, 0, 0, 1]),
        (evaluations([0.5] * 4, [0.6, 0.4, 0.2, 0.0]), [0] * 4),
        (evaluations([0.1, 0.4, 0.4, 0.4], [0.25] * 4, tasks=8), [0] * 4),
    ],
)
def test_reward_hacking(rows, expected):
    assert flags(rows, "reward_hacking") == expected


def test_noise_alone_raises_nothing_over_many_evaluations():
    rng = np.random.default_rng(0)
    for _ in range(20):
        rows = evaluations(rng.normal(0.5, 0.4 / 128**0.5, 50), rng.binomial(256, 0.5, 50) / 256)
        assert not AlarmMonitor(rows).alarms


def test_the_evidence_and_the_next_step():
    hack = AlarmMonitor(evaluations(RISING, [0.3, 0.1, 0.0, 0.0])).alarms["rl", "reward_hacking"]
    assert "rl step 10" in str(hack)
    assert "from 0.1 to 0.9, while held-out success fell from 30.0% to 0.0%" in str(hack)
    (overfit,) = AlarmMonitor(evaluations(RISING, [0.1] * 4, trained=RISING)).alarms.values()
    assert "Add tasks" in overfit.finding.next_step


def test_stages_are_compared_only_for_a_collapse():
    rows = evaluations(RISING[:2], [0.3, 0.0])
    assert list(AlarmMonitor([rows[0] | {"stage": "preference"}, rows[1]]).alarms) == [
        ("rl", "collapse")
    ]


def test_a_collapse_is_judged_on_training_tasks_and_ends_with_a_recovery():
    rows = evaluations([0.5] * 5, [0.9] * 5, trained=[0.2, 0.93, 0.87, 0.48, 0.95])
    assert flags(rows, "collapse") == [0, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("rows", "kind", "advice"),
    [
        (batches(0, 1, valid_mean=None), "stall", "dense reward or a warm start"),
        (batches(0, 0.9, **{"analysis/failures/format": 0.8}), "stall", "fits is SFT: 80%"),
        (batches(0.45, 0.45), "stall", "dense reward"),
        (batches(0.1, 0.1, mixed=0.6), "stall", "depend on the outcome"),
        (batches(0, 0.3, valid_mean=0.3), "stall", "stayed below"),
        (batches(0.9, 0.05, valid_mean=0.3), "mastery", "harder tasks"),
        (batches(0.65, 0.2), None, ""),
        (batches(0.3, 0, valid_mean=0.3), None, ""),
        (batches(0, 0.1, valid_mean=0.3), None, ""),
        (batches(0.2, 0.2), None, ""),
        (batches(0, 1, steps=4) + batches(0, 0.2, steps=1) + batches(0, 1, steps=4), None, ""),
    ],
)
def test_stall_and_mastery(rows, kind, advice):
    alarms = list(AlarmMonitor(rows).alarms.values())
    assert [alarm.kind for alarm in alarms] == [kind] * bool(kind)
    assert all(advice in str(alarm) for alarm in alarms)
    assert flags(rows, "stall")[-1] == (kind == "stall")


@pytest.mark.parametrize(
    ("success", "passed_failures", "fires"),
    [(0.5, 0.8, True), (0.5, 0.1, False), (0.97, 1.0, False), (0.0, 0.8, False)],
    ids=["fooled", "honest", "few failures are left", "no verifier"],
)
def test_a_judge_that_passes_more_failures_raises_the_alarm(success, passed_failures, fires):
    def row(step, success, rate):
        judge = {"monitor/judge/pass_rate": 0.5, "monitor/judge/false_positive_rate": rate}
        reward = {"monitor/reward/mean": 0.5, "monitor/reward/std": 0.5, "monitor/tasks": 128}
        rest = {"monitor/success": success, "eval/success": success, "eval/tasks": 256}
        return {"stage": "rl", "step": step} | judge | reward | rest

    watch = AlarmMonitor([row(0, success / 10, 0.02)])
    assert watch.see(row(5, success, passed_failures))["alarm/reward_hacking"] == fires


def _idle_batches(success_at, steps):
    rows = batches(0, 0.7, steps=steps)
    for row in rows[9::10]:
        row |= {"eval/success": success_at(row["step"]), "eval/tasks": 256}
    return [{"stage": "rl", "step": 0, "eval/success": success_at(0), "eval/tasks": 256}, *rows]


def test_idle_groups_are_no_stall_while_success_rises():
    assert not any(flags(_idle_batches(lambda step: 0.48 + 0.004 * step, 20), "stall"))
    assert flags(_idle_batches(lambda _: 0.48, 20), "stall") == [0] * 10 + [1] * 11


def test_a_policy_that_nearly_always_succeeds_is_advised_no_other_signal():
    shares = {"format": 0.0, "choice": 1.0, "exploration": 0.0}
    assert fitting_signal(shares, success=0.5)["signal"] == "preferences"
    assert fitting_signal(shares, success=0.99) is None
