import pytest

from turnax.envs.answers import right_fields
from turnax.envs.messages import FinalOutput, MessageError, ToolRequest, json_object, read_message

CALL = '{"name": "f", "arguments": {"a": 1}}'


@pytest.mark.parametrize(
    ("message", "chatter"),
    [
        (f" {CALL}\n", ""),
        (f"<think>hm</think>\n<tool_call>\n{CALL}\n</tool_call>", ""),
        (CALL.replace("arguments", "parameters"), ""),
        ('{"name": "f", "arguments": "{\\"a\\": 1}"}', ""),
        (f"Let me see. <tool_call>{CALL}</tool_call>", "Let me see."),
    ],
)
def test_reads_the_call_formats_of_chat_models(message, chatter):
    assert read_message(message) == ToolRequest("f", {"a": 1}, chatter)


def test_an_answer_counts_only_outside_calls_and_thoughts():
    block = "<final_output>{}</final_output>"
    assert read_message(f"Sure! {block} Bye") == FinalOutput("{}", "Sure!   Bye")
    assert read_message(CALL.replace("1", f'"{block}"')).name == "f"
    with pytest.raises(MessageError):
        read_message(f"<think>{block}</think>")


@pytest.mark.parametrize(
    "message",
    [
        "<final_output>{}",
        "</final_output>{}<final_output>",
        "<final_output>{}</final_output>" * 2,
        f"<tool_call>{CALL}</tool_call>" * 2,
        f"{CALL} {CALL}",
        "<final_output>" * 50_000,
    ],
    ids=range(6),
)
def test_two_answers_or_half_of_one_are_malformed(message):
    with pytest.raises(MessageError):
        read_message(message)


@pytest.mark.parametrize(
    "text",
    [
        '{"a": 1, "a": 2}',
        '{"a": NaN}',
        "{'a': 1}",
        '{"a": 1,}',
        "[]",
        '{"a":' * 99 + "1" + "}" * 99,
    ],
    ids=range(6),
)
def test_json_is_strict(text):
    with pytest.raises(MessageError):
        json_object(text)


@pytest.mark.parametrize(
    ("given", "label", "right"),
    [
        ("no action", "No Action", True),
        (" a \n b", "a b", True),
        ("한", "\u1112\u1161\u11ab", True),
        (None, "", True),
        (30, "30.0", True),
        ("3E1", 30, True),
        (True, "TRUE", True),
        ({"b": [1.0], "a": "X"}, {"a": "x", "b": ["1"]}, True),
        ("invalid", "valid", False),
        ("valid, invalid", "valid", False),
        (["valid"], "valid", False),
        ("ab", "a b", False),
        (None, "None", False),
        (None, 0, False),
        (7, "007", False),
        (1000, "1,000", False),
        (0.3, 0.1 + 0.2, False),
        (2**53 + 1, 2**53, False),
        (True, 1, False),
        (True, "yes", False),
        ([1, 2], [2, 1], False),
        ("1e" + "9" * 30, 1, False),
    ],
)
def test_how_fields_compare(given, label, right):
    assert right_fields({"x": given}, {"x": label}) == {"x": right}


def test_a_missing_field_is_wrong_even_if_its_label_is_blank():
    assert right_fields({"A": ""}, {"a": ""}) == {"a": False}
