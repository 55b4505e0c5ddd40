import datetime
import json
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest

from support.bank import balance, bank
from support.episodes import call, play
from turnax.envs import State, Task, ToolEnv, record, replay, tool


class Address(pydantic.BaseModel):
    city: str


def ship(
    to: Address,
    day: datetime.date,
    state: State,
    boxes: Annotated[int, pydantic.Field(gt=0, description="How many.")] = 1,
    speed: Literal["slow", "fast"] = "slow",
):
    """Ship it."""
    return [to, day, boxes, speed, {np.float32("nan")}]


def reply(function, arguments, **options):
    env = ToolEnv([function], [Task("?", {"a": 1})], **options)
    return play(env, [call(env.tools[0]["function"]["name"], **arguments)]).observations[-1]


def test_the_schema_comes_from_the_signature():
    function = tool(ship).interface.schema["function"]
    properties = function["parameters"]["properties"]
    assert (function["description"], function["parameters"]["required"]) == (
        "Ship it.",
        ["to", "day"],
    )
    assert list(properties) == ["to", "day", "boxes", "speed"]
    expected = {"type": "integer", "exclusiveMinimum": 0, "default": 1, "description": "How many."}
    assert (properties["boxes"], properties["speed"]["enum"]) == (expected, ["slow", "fast"])


@pytest.mark.parametrize(
    "change",
    [{"boxes": "3"}, {"boxes": True}, {"boxes": 0}, {"day": "soon"}, {"state": {}}, {"to": {}}],
)
def test_arguments_are_validated_strictly(change):
    good = {"to": {"city": "Busan"}, "day": "2026-01-31"}
    assert json.loads(reply(ship, good)) == [{"city": "Busan"}, "2026-01-31", 1, "slow", [None]]
    assert reply(ship, good | change).startswith(f"error: bad arguments: {next(iter(change))}")


PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "function", "function": {"name": "twice", "parameters": PARAMETERS}},
        {"name": "twice", "input_schema": PARAMETERS},
        {"name": "twice", "inputSchema": PARAMETERS},
        {"toolSpec": {"name": "twice", "inputSchema": {"json": PARAMETERS}}},
    ],
)
def test_a_virtual_api_has_the_production_schema(schema):
    twice = tool(lambda n: 2 * n, interface=schema)
    assert twice.interface.schema["function"]["parameters"] == PARAMETERS
    assert reply(twice, {"n": 4}) == "8"
    assert reply(twice, {"n": "4"}) == "error: bad arguments: n: '4' is not of type 'integer'"


def test_coroutines_and_seeded_generators():
    async def roll(rng: np.random.Generator):
        return rng.random()

    env = bank(roll)
    rolls = [play(env, [call("roll")] * 2, seed=seed).observations[1:] for seed in (0, 0, 1)]
    assert rolls[0] == rolls[1]
    assert len({*map(float, rolls[0] + rolls[2])}) == 4


def rate(currency: str, amount: float = 1):
    if currency == "XXX":
        raise ValueError("no such currency")
    return {"won": 1400 * amount}


def test_recorded_calls_are_replayed_and_others_are_an_error(tmp_path):
    live = record(rate, tmp_path / "calls.jsonl")
    assert (live("USD"), live(amount=2.0, currency="USD")) == ({"won": 1400}, {"won": 2800})
    with pytest.raises(ValueError, match="no such currency"):
        live("XXX")
    env = bank(replay(rate, tmp_path / "calls.jsonl"))
    given = [("USD", 1), ("USD", 2), ("XXX", 1), ("EUR", 1)]
    played = play(env, [call("rate", currency=c, amount=a) for c, a in given])
    assert played.observations[1:] == [
        '{"won": 1400}',
        '{"won": 2800.0}',
        "error: no such currency",
        "error: no response was recorded for this call",
    ]
    assert played.metrics["unrecorded_calls"] == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no call of rate"),
        ('\n{"tool": "rate", "argu', "line 2"),
        ('{"tool": "rate", "arguments": {}}', "line 1: expected"),
        ('{"tool": "rate", "arguments": {"x": 1}, "result": 1}', "line 1: currency"),
        ('{"version": 2}', "reads version 1"),
    ],
)
def test_a_bad_recording_is_explained(tmp_path, content, message):
    (tmp_path / "calls.jsonl").write_text(content)
    with pytest.raises(ValueError, match=message):
        replay(rate, tmp_path / "calls.jsonl")


def test_an_outage_does_not_replace_a_recorded_result(tmp_path):
    rows = [{"result": 1}, {"result": 2}, {"error": "503"}]
    lines = [json.dumps({"tool": "rate", "arguments": {"currency": "USD"}} | row) for row in rows]
    (tmp_path / "calls.jsonl").write_text("\n".join(lines))
    replayed = tool(replay(rate, tmp_path / "calls.jsonl"), effect="write")
    assert reply(replayed, {"currency": "USD"}, allow=["rate"]) == "2"


def test_a_validator_that_crashes_is_the_agents_bad_argument():
    def size(code: Annotated[str, pydantic.AfterValidator(lambda key: {"S": 1}[key])]):
        return code

    assert [reply(size, {"code": code}) for code in "SX"] == ["1", "error: bad arguments: 'X'"]


def untyped(x):
    pass


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tool(untyped), r"untyped\(x\): .* have annotations"),
        (lambda: tool(lambda: 1), "needs a name"),
        (lambda: tool(rate, effect="buy"), "effect is one of"),
        (lambda: tool(untyped, interface=rate), "does not fit"),
        (
            lambda: tool(untyped, interface={"name": "f", "parameters": {"type": 1}}),
            "invalid at type",
        ),
        (lambda: bank(record(rate, "calls.jsonl")), "calls a live system"),
        (lambda: bank(balance), "two tools are named 'balance'"),
        (lambda: bank(allow=["depsoit"]), "'depsoit', which is not a tool"),
        (lambda: bank(allow="deposit"), "must be a list"),
        (lambda: bank(database=None), "there is no database"),
        (lambda: bank(database="missing.db"), "cannot read the database"),
        (lambda: bank(database=__file__), "not a database"),
        (lambda: bank(tasks=[]), "at least one"),
        (lambda: bank(tasks=[Task("?")]), "needs verify"),
        (lambda: bank(faults={"empty": 0.6, "stale": 0.6}), "more than 1"),
    ],
)
def test_mistakes_in_building_are_explained(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
