import json
from pathlib import Path

import pytest

from support import bank
from support.runs import TOYS
from turnax.experiments import UserError, check_env
from turnax.scripts.cli import main

BANK = f"{Path(bank.__file__)}:flawed"


def test_a_sound_environment_has_no_problems_and_three_baselines():
    report = check_env(BANK)
    assert (report["tasks"], report["tools"], report["problems"]) == (20, 4, [])
    rates = {name: own["success"] for name, own in report["baselines"].items()}
    assert rates == {"expert": 1, "do_nothing": 0, "constant": 0.5}


@pytest.mark.parametrize(
    ("flaw", "problem"),
    [
        ("clock", "determinism: the result of clock differs"),
        ("shared", "isolation: the result of"),
        ("classify", "leak: the result of classify gives away the label 'size'"),
        ("prompt", "leak: the prompt gives away the label 'size'"),
        ("number", "leak: the prompt gives away the label 'n'"),
        ("stub", "tool: nothing ever came back from stub"),
        ("peek", "leak: peek reads TASKS"),
        ("overlap", "leak: 4 of 4 held-out tasks are also training tasks"),
        ("broken", "tool: broken fails in 20 of the expert's 20 calls"),
        ("one label", "baseline: a constant answer solves 10 of 10"),
        ("impossible", "baseline: the expert solves only 0 of 20"),
        ("generous", "reward: on 10 of 20 tasks, a constant answer fails and is paid"),
        ("fragile", "crash: step raised ZeroDivisionError"),
    ],
)
def test_each_flaw_is_reported_and_nothing_else(flaw, problem):
    problems = check_env(BANK, [f"env.flaw={flaw}"])["problems"]
    assert problems
    assert all(text.startswith(problem) for text in problems), problems


def test_the_exposed_variant_of_ops_is_found_out():
    problems = check_env("ops", ["env.variant=exposed"], tasks=12)["problems"]
    assert [text.split(":")[0] for text in problems] == ["reward", "leak"]
    assert "read_metadata" in problems[1]


def test_a_plain_gymnasium_environment_is_checked_as_far_as_it_can_be():
    report = check_env(f"{TOYS}:Ascii")
    assert (report["tasks"], list(report["baselines"])[-1]) == (20, "do_nothing")
    assert "no demonstrator named 'expert'" in report["notes"][0]


def test_schemas_are_compared_field_by_field(tmp_path):
    tools = {
        x["function"]["name"]: x["function"] for x in json.loads(json.dumps(bank.bank().tools))
    }
    del tools["confirm"]
    tools["close"]["parameters"]["properties"]["why"]["enum"].reverse()
    tools["close"]["parameters"]["title"] = "Close"

    def problems():
        spec = [
            {"name": n, "description": x["description"], "input_schema": x["parameters"]}
            for n, x in tools.items()
        ]
        (tmp_path / "spec.json").write_text(json.dumps(spec))
        return check_env(BANK, spec=tmp_path / "spec.json", tasks=10)["problems"]

    assert problems() == []
    tools["balance"]["parameters"]["properties"]["account"]["type"] = "string"
    tools["deposit"]["parameters"]["required"].append("amount")
    tools["shut"] = tools.pop("close")
    assert problems() == [
        'schema: balance.properties.account.type is "integer" here, and "string" in production',
        'schema: deposit.required is ["account"] here, and ["account", "amount"] in production',
        "schema: shut is in production only",
        "schema: close is not in production",
    ]


def test_behaviour_is_compared_with_recorded_calls_in_order(tmp_path):
    rows = [
        *[("deposit", 1, {"result": "ok"})] * 20,
        ("balance", 1, {"result": {"balance": 30}}),
        ("close", 1, {"result": None}),
        ("balance", 1, {"error": "no such account"}),
        ("balance", 1, {"result": {"balance": 10, "currency": "KRW"}, "task": 2}),
    ]
    lines = [json.dumps({"tool": n, "arguments": {"account": i}} | more) for n, i, more in rows]
    (tmp_path / "calls.jsonl").write_text("\n".join(lines))
    assert check_env(BANK, calls=tmp_path / "calls.jsonl")["problems"] == [
        "behaviour: line 23, balance: it succeeds here, and fails in production: no such account",
        'behaviour: line 24, balance: the result.currency is absent here, and "KRW" in production',
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": ["flaw=clock"]}, "Write env.flaw"),
        ({"spec": __file__}, "not valid JSON"),
        ({"calls": __file__}, "line 1"),
        ({"calls": "missing.jsonl"}, "cannot read"),
        ({"tasks": 0}, "at least 1"),
    ],
)
def test_bad_input_is_explained(options, message):
    with pytest.raises(UserError, match=message):
        check_env(BANK, **options)


def test_the_command_prints_json_and_exits_1_on_a_problem(capsys):
    assert main(["check-env", BANK]) == 0
    assert capsys.readouterr().out.endswith("No problems found.\n")
    assert main(["check-env", BANK, "env.flaw=peek", "--json"]) == 1
    assert len(json.loads(capsys.readouterr().out)["problems"]) == 1
