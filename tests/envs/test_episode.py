import pytest

from support.episodes import call, play
from turnax.envs import make


@pytest.mark.parametrize(
    ("env", "messages", "expected"),
    [
        (
            "game",
            [
                call("query_status"),
                call("use_item", item="bandage"),
                call("fly"),
                call("take_vehicle"),
            ],
            {"wrong_tools": 1, "wrong_order": 1, "bad_arguments": 1, "unknown_tools": 1}
            | {"error_turns": 2, "turns_after_error": 2, "errors_after_error": 1},
        ),
        (
            "sop",
            [call("get_product", product_id="none"), call("get_order"), "?"],
            {"wrong_order": 1, "bad_arguments": 2, "malformed": 1, "errors_after_error": 2},
        ),
        ("shop", [call("pay", item="A")], {"wrong_order": 1, "bad_arguments": 0, "error_turns": 1}),
        (
            "ops",
            [call("inspect"), call("read_metadata")],
            {"wrong_order": 1, "wrong_tools": 1, "error_turns": 1, "turns_after_error": 0},
        ),
    ],
)
def test_what_the_checklist_counts(env, messages, expected):
    metrics = play(make(env), messages).metrics
    assert {name: metrics[name] for name in expected} == expected
