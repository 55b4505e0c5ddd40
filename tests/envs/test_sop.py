import json

import numpy as np
import pytest

from support.episodes import answer, call, demonstrate, play
from turnax.envs import make


def facts_of(played):
    return dict(line.split(": ") for text in played.observations for line in text.splitlines())


def by_the_book(f):
    window = 14 if f["category"] == "food" else 60 if f["tier"] == "gold" else 30
    eligible = int(f["days_since_delivery"]) <= window
    actions = {"defective": "replace", "wrong item": "refund", "changed mind": "store credit"}
    charged = (f["reason"], f["opened"]) == ("changed mind", "yes")
    return {
        "customer_id": f["customer_id"],
        "window_days": window,
        "eligible": eligible,
        "action": actions[f["reason"]] if eligible else "reject",
        "fee_percent": (20 if f["category"] == "electronics" else 10) if charged else 0,
        "escalate": int(f["price"]) > 200 or int(f["past_refunds"]) >= 3,
    }


def test_labels_follow_from_the_written_procedure_and_the_observations():
    env = make("sop")
    for task in range(100):
        played = demonstrate(env, "expert", task)
        assert played.messages[-1] == answer(**by_the_book(facts_of(played)))


def test_a_look_up_needs_the_id_that_the_order_names():
    env = make("sop")
    known = facts_of(demonstrate(env, "expert", 0))["customer_id"]
    guesses = [f"C{i}" for i in range(10)]
    replies = [
        play(env, [call("get_customer", customer_id=c)] * 2).observations[-1] for c in guesses
    ]
    assert [c for c, reply in zip(guesses, replies, strict=True) if "tier" in reply] == [known]


@pytest.mark.parametrize(
    ("options", "step", "change", "around", "expected"),
    [
        ({}, 0, {"escalate": "maybe"}, "", 0),
        ({"reward": "scheduled", "dense_until": 0, "binary_from": 4}, 0, {"action": 1}, "", 5 / 6),
        ({"reward": "scheduled", "dense_until": 0, "binary_from": 4}, 2, {"action": 1}, "", 5 / 12),
        ({"reward": "blended"}, 0, {}, "Happy to help!", 1),
        ({"gates": True, "process": 0.1}, 0, {}, "Happy to help!", -0.4),
        ({"gates": True, "process": 0.1}, 0, {"customer_id": "C99"}, "", -0.1),
        ({"gates": True, "process": 0.1}, 0, {"action": "환불"}, "", -0.4),
        ({"gates": True, "process": 0.1}, 0, {"action": "sudo refund"}, "", -0.4),
    ],
)
def test_rewards(options, step, change, around, expected):
    env = make("sop", **options)
    env.training_step = step
    expert = demonstrate(env, "expert", 0)
    fields = json.loads(json.dumps(by_the_book(facts_of(expert))).lower()) | change
    played = play(env, [*expert.messages[:-1], around + answer(**fields)])
    assert (played.total, played.success) == (pytest.approx(expected, abs=1e-6), not change)


@pytest.mark.parametrize("name", ["sop", "shop", "ops"])
def test_grades_divide_the_tasks_and_harder_ones_take_the_expert_longer(name):
    env, grades = make(name), [make(name, difficulty=grade) for grade in range(3)]
    assert sum(grade.num_eval_tasks for grade in grades) == 256
    assert min(grade.num_eval_tasks for grade in grades) >= 30
    turns = np.array([len(demonstrate(env, "expert", task, task).messages) for task in range(90)])
    difficulty = env.declaration.tasks["train"].difficulty[:90]
    assert turns[difficulty == 0].mean() < turns[difficulty == 2].mean()
