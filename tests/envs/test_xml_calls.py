"""Qwen3.5's tool calls, whose arguments get their types from the tool's schema."""

import json

import pytest

from support.templates import write_family
from turnax.envs import Task, ToolEnv, parse_turn
from turnax.experiments.models.model import read_model
from turnax.experiments.models.template import tool_call


def written(name="f", **arguments):
    parts = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parts}</function>\n</tool_call>"


def schemas(**properties):
    parameters = {"type": "object", "properties": properties, "$defs": {"Box": {"type": "object"}}}
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


OPTIONAL_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        (
            {"type": "string"},
            "\n  two\nlines </parameter> here\n",
            "\n  two\nlines </parameter> here\n",
        ),
        ({"type": "string"}, "</think></tool_call>", "</think></tool_call>"),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, "123", 123),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["number", "null"]}, "-1.5", -1.5),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": "array"}, '[1, "2"]', [1, "2"]),
        ({"$ref": "#/$defs/Box"}, '{"a": null}', {"a": None}),
        ({"$ref": "#/properties/x"}, "1", "1"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        (OPTIONAL_TEXT, "None", None),
        (OPTIONAL_TEXT, "7", "7"),
        ({}, "7", 7),
        (None, "7", "7"),
    ],
)
def test_an_argument_has_the_type_that_its_schema_gives(schema, text, expected):
    turn = parse_turn(f"Sure.\n\n{written(x=text, y=1)}", ["f"], schemas=schemas(x=schema))
    assert (turn.content, turn.reasoning) == ("Sure.", None)
    assert json.dumps(turn.calls[0].arguments) == json.dumps({"x": expected, "y": "1"})


@pytest.mark.parametrize(
    "text",
    [
        written(x=1).removesuffix("</tool_call>"),
        written(x=1).replace("</parameter>", ""),
        written(x=1).replace("</function>", "<parameter=x>\n2\n</parameter></function>"),
        written("other"),
        "<tool_call><function=f><parameter=x>" * 5000,
    ],
    ids=["unclosed", "an open argument", "an argument twice", "another tool", "endless"],
)
def test_a_broken_call_stays_text(text):
    assert parse_turn(text, ["f"]) == (None, text, ())


@pytest.mark.parametrize(
    ("family", "tag"), [("qwen3.5", "<function=f>"), ("granite3", "<|tool_call|>[")]
)
def test_calls_are_written_in_a_familys_own_syntax_and_read_back(tmp_path, family, tag):
    chat = read_model(write_family(tmp_path, family)).chat
    tools = schemas(a={"type": "string"}, b={"type": "boolean"}, c={"type": "array"})
    given = [{"a": "12", "b": True, "c": [{"é": 1.5}]}, {}]
    message = {"role": "assistant", "content": "", "tool_calls": [tool_call("f", x) for x in given]}
    text = chat.decode(chat.turn(message, tools))
    assert tag in text
    turn = parse_turn(text, ["f"], schemas=tools)
    assert ([call.arguments for call in turn.calls], turn.content) == (given, "")


def test_a_template_that_takes_one_system_message_is_given_them_all(tmp_path):
    chat = read_model(write_family(tmp_path, "qwen3.5")).chat
    said = [("system", "a"), ("system", "b"), ("user", "c"), ("system", "d")]
    text = chat.decode_part(chat.opening([{"role": r, "content": x} for r, x in said], []))
    assert text.startswith(
        "<start>system\na\n\nb<stop>\n<start>user\nc<stop>\n<start>user\nd<stop>"
    )


def test_the_kit_runs_such_a_call():
    def repeat(text: str, times: int) -> str:
        """Repeats."""
        return text * times

    env = ToolEnv([repeat], [Task("Go.", {"a": 1})])
    env.reset(seed=0)
    assert env.step(written("repeat", text=12, times=2))[0] == "1212"
