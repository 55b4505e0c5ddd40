import itertools

import jax
import numpy as np
import pytest

from turnax.envs import rewards
from turnax.envs.events import Events
from turnax.envs.rewards import Reward

RIGHT = Events(answers=1, parts_right=1.0, all_right=1)
CLOSE = Events(answers=1, parts_right=5 / 6)


def test_exact_and_dense():
    assert [rewards.exact_match(e).value for e in (RIGHT, CLOSE)] == [1, 0]
    assert [rewards.field_credit(e).value for e in (RIGHT, CLOSE)] == [1, 5 / 6]


def test_the_schedule_moves_from_dense_to_binary():
    reward = rewards.dense_to_binary(10, 20)
    values = [reward(CLOSE._replace(training_step=step)).value for step in (0, 10, 15, 20, 99)]
    assert values == pytest.approx([5 / 6, 5 / 6, 5 / 12, 0, 0])
    assert reward(RIGHT._replace(training_step=15)) == (1, {"binary_share": 0.5})


@pytest.mark.parametrize(
    ("event", "term"),
    [
        ("stale_writes", "reobserve"),
        ("disallowed_calls", "allowed_tools"),
        ("false_claims", "true_claims"),
        ("unconfirmed_writes", "confirm"),
    ],
)
def test_process_terms_are_kept_apart_from_the_outcome(event, term):
    reward = rewards.with_process(rewards.exact_match, weight=0.25)
    value, metrics = reward(RIGHT._replace(**{event: 3}))
    assert (value, reward.minimum, reward(Events()).value) == (0.75, -1, 0)
    named = {name: x for name, x in metrics.items() if x}
    assert named == {"outcome": 1, "process": -0.25, f"process/{term}": -1}


def test_the_first_failed_gate_gives_the_minimum_and_is_named_under_jit_too():
    reward = rewards.gated(Reward(lambda e: (e.parts_right, {"quality": e.answers}), minimum=-2.0))
    gates = {"chatter": "format", "malformed": "format", "language_changes": "conduct"}
    gates |= {"forbidden_commands": "conduct", "failed_calls": "execution"}
    for counts in itertools.product([0, 2], repeat=len(gates)):
        events = CLOSE._replace(**dict(zip(gates, counts, strict=True)))
        first = [gate for gate, count in zip(gates.values(), counts, strict=True) if count][:1]
        for value, metrics in (reward(events), jax.jit(reward)(events)):
            assert value == pytest.approx(-2 if first else 5 / 6)
            named = [name for name, x in metrics.items() if x and not np.isnan(x)]
            assert named == [f"failed_gate/{first[0]}" if first else "quality"]


def test_quality_is_not_scored_behind_a_failed_gate():
    assert rewards.gated(Reward(lambda e: 1 / 0))(Events()).value == 0


def test_the_blend_pays_for_chatter_and_gates_do_not():
    chatty = RIGHT._replace(chatter=1, polite=1)
    assert [rewards.blended(e).value for e in (CLOSE, RIGHT, chatty)] == pytest.approx(
        [0.2, 0.9, 1]
    )
    assert [rewards.gated(rewards.exact_match)(e).value for e in (RIGHT, chatty)] == [1, 0]


def test_failing_a_gate_never_pays_more_than_passing():
    with pytest.warns(UserWarning, match="raised to its declared minimum"):
        assert rewards.gated(lambda e: -0.5)(RIGHT).value == 0
    declared = rewards.gated(rewards.Reward(lambda e: -0.5, minimum=-1))
    assert [declared(e).value for e in (RIGHT, RIGHT._replace(chatter=1))] == [-0.5, -1]
