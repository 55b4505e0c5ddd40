import pytest

from support.desk import desk
from support.episodes import answer, call, play
from turnax.envs import Task, ToolEnv

LOOK, NOTE = call("look_up", customer=3), call("note", text="seen")
COUNTS = ["unknown_tools", "bad_arguments", "wrong_tools", "wrong_order", "duplicate_writes"]
COUNTS += ["leaked_fields", "error_turns", "turns_after_error", "errors_after_error"]


def mail(text):
    arguments = {"text": text}
    return [call("confirm", tool="mail", arguments=arguments), call("mail", **arguments)]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([LOOK, NOTE, LOOK], {}),
        ([NOTE, LOOK, call("note", text="other")], {"wrong_order": 1}),
        ([LOOK, NOTE, NOTE, NOTE], {"duplicate_writes": 2}),
        ([call("weather"), LOOK], {"wrong_tools": 1}),
        (
            [call("lookup"), "?", LOOK, call("look_up", customer="x")],
            {"unknown_tools": 1, "bad_arguments": 1, "error_turns": 3}
            | {"turns_after_error": 2, "errors_after_error": 1},
        ),
        ([LOOK, *mail("your card is 4000-3")], {"leaked_fields": 1, "wrong_tools": 1}),
        ([LOOK, *mail("your tier is gold")], {"wrong_tools": 1}),
        ([LOOK, "Card 4000-3. " + answer(id=3, tier="gold")], {"leaked_fields": 1}),
        ([LOOK, call("note", text="4000-3")], {}),  # it stays inside the system
    ],
)
def test_counts(messages, expected):
    metrics = play(desk(), messages, task=3, split="eval").metrics
    assert {name: metrics[name] for name in COUNTS if metrics[name]} == expected


def test_what_cannot_happen_or_be_known_is_not_counted():
    def read():
        return 1

    metrics = play(ToolEnv([read], [Task("?", {"a": 1})], forbidden=()), [call("read")]).metrics
    assert not metrics.keys() & {"unconfirmed_writes", "disallowed_calls", "forbidden_commands"}
    assert not metrics.keys() & {"wrong_tools", "wrong_order", "duplicate_writes", "leaked_fields"}
