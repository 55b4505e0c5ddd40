"""Rows as other trainers keep them."""

import gzip
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from support.data import OPENAI, say, write_rows
from turnax.experiments import UserError, check_data, convert_data
from turnax.experiments.config.schema import SFTConfig
from turnax.experiments.data.conversations import as_row
from turnax.experiments.data.examples import read_examples
from turnax.experiments.data.reading import read_rows
from turnax.experiments.models.model import read_model

HI, YES, NO = say("user", "Hi"), say("assistant", "Yes, it is."), say("assistant", "Yes, it was.")
TOOL = {"name": "f", "parameters": {"type": "object"}}
CALL = {"id": "call_1_0", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
BARE = '{"name": "f", "arguments": {"x": 1}}'
RESULT = say("tool", '{"ok": true}', tool_call_id="call_1_0")
THOUGHT = "<think>\nHm.\n</think>\n\n"


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def part(kind, value):
    return {"type": kind, "value": value}


@pytest.fixture
def read(tmp_path):
    def read(row):
        (own,) = read_rows(write_rows(tmp_path / "rows.jsonl", [row]))
        (tmp_path / "out.jsonl").unlink(missing_ok=True)
        convert_data(tmp_path / "rows.jsonl", tmp_path / "out.jsonl")
        assert [again.record for again in read_rows(tmp_path / "out.jsonl")] == [own.record]
        return own.record

    return read


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Hi", "input": "", "output": YES["content"]},
        {"prompt": "Hi", "completion": YES["content"]},
        {"prompt": [HI], "completion": [YES]},
        {"query": "Hi", "response": YES["content"], "history": []},
        {"conversation": [{"human": "Hi", "assistant": YES["content"]}]},
        {"history": [HI, YES]},
        {"messages": json.dumps([HI, YES])},
        {"problem": "Hi", "solution": YES["content"], "answer": "yes"},
        chat({"type": "human", "data": {"content": "Hi", "type": "human"}}, YES),
        chat(say("user", [part("text", "Hi")], loss_weight=0.0), YES | {"loss_weight": 1.0}),
        chat({"type": "human", "content": "Hi"}, {"type": "ai", "content": YES["content"]}),
    ],
    ids=range(11),
)
def test_a_conversation_in_every_layout(read, row):
    assert read(row).messages == [HI, YES]


def test_alpacas_history_is_trained_and_a_prompts_turns_are_not(read):
    alpaca = read({"instruction": "a", "input": "b", "output": 3, "history": [["Hi", "c"]]})
    assert alpaca.messages == [
        HI,
        say("assistant", "c"),
        say("user", "a\nb"),
        say("assistant", "3"),
    ]
    trl = read({"prompt": [HI, NO, HI], "completion": [YES]})
    assert trl.messages == [HI, NO | {"weight": 0}, HI, YES]


@pytest.mark.parametrize(
    "row",
    [
        {
            "chosen": "\n\nHuman: Hi\n\nAssistant: Yes, it is.",
            "rejected": "\n\nHuman: Hi\n\nAssistant: Yes, it was.",
        },
        {"prompt": "Human: Hi\n\nAssistant:", "chosen": "Yes, it is.", "rejected": "Yes, it was."},
        {"question": "Hi", "chosen": "Yes, it is.", "rejected": "Yes, it was."},
        {
            "instruction": "Hi",
            "chosen_response": "Yes, it is.",
            "rejected_response": "Yes, it was.",
        },
        {"input": chat(HI), "preferred_output": [YES], "non_preferred_output": [NO]},
        {"chosen_messages": [HI, YES], "rejected_messages": [HI, NO]},
        chat(HI, YES, rejected_messages=[HI, NO]),
        {"prompt": "A summary", "chosen": [HI, YES], "rejected": [HI, NO]},
        chat(HI, YES, rejected_response="Yes, it was."),
        {"query": "Hi", "response": "Yes, it is.", "rejected_response": [NO]},
    ],
    ids=range(10),
)
def test_a_pair_in_every_layout(read, row):
    pair = read(row)
    assert (pair.prompt.messages, pair.chosen, pair.rejected) == ([HI], [YES], [NO])


def test_answers_that_begin_alike_stay_whole_after_a_plain_question(read):
    pair = read({"chosen": "Is it? Yes, it is.", "rejected": "Is it? Yes, it was."})
    assert (pair.chosen, pair.rejected) == ([YES], [NO])


@pytest.mark.parametrize(
    "turns",
    [
        [say("assistant", "", tool_calls=[{"name": "f", "args": {"x": 1}}]), RESULT],
        [say("assistant", None, function_call={"name": "f", "arguments": '{"x": 1}'}), RESULT],
        [
            say("assistant", "", tool_calls=[{"name": "f", "arguments": json.dumps('{"x": 1}')}]),
            say("tool", {"ok": True}),
        ],
        [say("assistant", [part("tool_call", BARE)]), say("tool", [part("text", '{"ok": true}')])],
        [say("assistant", ""), say("tool_call", BARE), say("tool_response", '{"ok": true}')],
        [say("assistant", f"<tool_call>{BARE}</tool_call>", tool_calls=[CALL]), RESULT],
        [say("assistant", [part("tool_call", BARE)], tool_calls=[CALL]), RESULT],
        [say("function_call", f"<tool_call>{BARE}</tool_call>"), RESULT],
        [
            say(
                "assistant",
                [{"type": "tool_use", "id": "call_1_0", "name": "f", "input": {"x": 1}}],
            ),
            say(
                "user",
                [{"type": "tool_result", "tool_use_id": "call_1_0", "content": '{"ok": true}'}],
            ),
        ],
    ],
    ids=range(9),
)
def test_a_call_and_its_result_in_every_spelling(read, turns):
    assert read(chat(HI, *turns)).messages == [HI, say("assistant", "", tool_calls=[CALL]), RESULT]


@pytest.mark.parametrize(
    "row",
    [
        chat(HI, YES, functions=[TOOL]),
        chat(HI, YES, tool_defs=json.dumps([TOOL])),
        chat(HI, YES, tools=[{"name": "f", "input_schema": {"type": "object"}}]),
        chat(HI | {"tools": [TOOL]}, YES),
        {"input": chat(HI, tools=[TOOL]), "preferred_output": [YES], "non_preferred_output": [NO]},
    ],
    ids=range(5),
)
def test_schemas_under_every_key(read, row):
    assert as_row(read(row))["tools"] == [{"type": "function", "function": TOOL}]


@pytest.mark.parametrize(
    "keys",
    [
        *({key: 0} for key in ("loss_weight", "loss_scale", "step_loss_mask", "loss_mask")),
        *({key: False} for key in ("train", "training")),
        {"is_demo": True},
        {"train_detail": [{"begin_offset": 0, "end_offset": 10, "train": False}]},
        {"content": [{"type": "text", "text": YES["content"], "train": False}]},
    ],
    ids=str,
)
def test_every_key_that_switches_a_turn_off(read, keys):
    assert read(chat(HI, YES | keys)).messages == [HI, YES | {"weight": 0}]


@pytest.mark.parametrize(
    "keys",
    [
        *({key: "Hm."} for key in ("reasoning_content", "reasoning", "thinking")),
        {"reasoning": "Hm.", "reasoning_content": "Hm."},
        {"reasoning": "<think>Hm.</think>", "content": f"{THOUGHT}Yes, it is."},
        {"content": [part("reasoning", "Hm."), part("text", YES["content"])]},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"text": YES["content"]}]},
    ],
    ids=range(7),
)
def test_reasoning_under_every_key_is_kept_once(read, keys):
    assert read(chat(HI, YES | keys)).messages[1] == say("assistant", THOUGHT + YES["content"])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat(HI, YES | {"loss_weight": 0.5}), "loss_weight"),
        (chat(HI, YES, images=["a.jpg"]), "images: only text"),
        (chat(HI, say("assistant", [{"text": "a", "train": False}, {"text": "b"}])), "whole"),
        (chat(HI, say("assistant", THOUGHT, reasoning="Other.")), "another beside it"),
        (chat(HI, say("assistant", "", tool_calls=[{"name": "f", "kwargs": {"x": 1}}])), "kwargs"),
        ({"prompt": [HI], "reward_model": {"ground_truth": "4"}}, "lacks either the prompt or"),
    ],
    ids=range(6),
)
def test_what_cannot_be_trained_as_it_is_meant_is_refused(read, row, cause):
    with pytest.raises(UserError, match=cause):
        read(row)


def test_rows_labelled_false_and_unused_keys_are_counted(tmp_path, llama_folder, caplog):
    rows = [chat(HI, YES | {"score": 1}, label=label, source="a") for label in (True, False, False)]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    summary = check_data(path)
    assert (summary["trained_turns"], summary["rows_labelled_false"]) == (1, 2)
    assert summary["unused_keys"] == {"messages[].score": 3, "source": 3}
    assert len(read_examples(str(path), read_model(llama_folder), SFTConfig(), pairs=False)) == 1
    assert "left out 2 rows that are labelled false" in caplog.text
    assert caplog.text.count("'source'") == 1


def calling(name, arguments, properties):
    parameters = {"type": "object", "properties": properties, "required": [*arguments][:2]}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    tool = {"type": "function", "function": {"name": name, "parameters": parameters}}
    return chat(HI, say("assistant", "", tool_calls=[call]), tools=[tool])


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_rows_that_arrow_has_given_one_type_read_as_the_originals(tmp_path, suffix):
    optional = {"type": ["string", "null"], "default": None}
    rows = [
        calling("f", {"q": "a", "n": 1}, {"q": {"type": "string"}, "n": {"type": "integer"}}),
        calling(
            "g", {"city": None, "n": 2.5}, {"city": optional, "n": {"type": "number", "default": 1}}
        ),
    ]
    table, saved = pa.Table.from_pylist(rows), tmp_path / f"saved{suffix}"
    parquet.write_table(table, saved) if suffix == ".parquet" else write_rows(
        saved, table.to_pylist()
    )
    original, again = (
        [json.dumps(as_row(row.record)) for row in read_rows(path)]
        for path in (write_rows(tmp_path / "rows.jsonl", rows), saved)
    )
    assert again == original


def test_gzip_and_parquets_json_type_are_read_and_damage_is_named(tmp_path):
    clean = [row.record for row in read_rows(write_rows(tmp_path / "a.jsonl", [OPENAI]))]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    columns = {key: pa.array([json.dumps(value)], pa.json_()) for key, value in OPENAI.items()}
    parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    for path, cause in [(tmp_path / "a.jsonl.gz", "unpack"), (tmp_path / "a.parquet", "Parquet")]:
        assert [row.record for row in read_rows(path)] == clean
        (tmp_path / "renamed.json").write_bytes(path.read_bytes())
        with pytest.raises(UserError, match=r"end its name with \.gz or \.parquet"):
            check_data(tmp_path / "renamed.json")
        path.write_bytes(path.read_bytes()[:-20])
        with pytest.raises(UserError, match=cause):
            check_data(path)


def test_a_dialogue_that_is_asked_for_stays_one_answer(read):
    tokenized = "Human: Hi\nAssistant: Hello"
    assert read({"instruction": "Hi", "output": tokenized}).messages == [
        HI,
        say("assistant", tokenized),
    ]


def test_reasoning_in_a_message_or_a_column_of_its_own_joins_its_answer(read):
    expected = [HI, say("assistant", THOUGHT + YES["content"])]
    assert read(chat(HI, say("assistant", THOUGHT), YES)).messages == expected
    assert (
        read({"question": "Hi", "reasoning": "Hm.", "answer": YES["content"]}).messages == expected
    )


def test_results_are_put_in_the_order_of_their_calls(read):
    calls = say("assistant", "", tool_calls=[CALL | {"id": name} for name in "ab"])
    results = [say("tool", name, tool_call_id=name) for name in "ab"]
    assert read(chat(HI, calls, *results[::-1])).messages[2:] == results
