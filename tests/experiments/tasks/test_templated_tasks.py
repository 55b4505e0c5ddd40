"""A task is the same task, on the same side, as messages and as templated text."""

from pathlib import Path

import pytest

from support.data import say, write_rows
from turnax.experiments.config.schema import EnvConfig
from turnax.experiments.data.reading import read_rows
from turnax.experiments.data.turn_markers import readings
from turnax.experiments.tasks.datasets.splitting import split_dataset
from turnax.experiments.tasks.environments import open_env_spec
from turnax.experiments.tasks.history import History
from turnax.experiments.tasks.identity import row_marks
from turnax.experiments.tasks.pools import TRAINING_TASKS
from turnax.experiments.tasks.splits import Needs

FORMATS = {
    "messages": None,
    "chatml": "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n",
    "llama3": "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n{}<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "llama2": "<s>[INST] <<SYS>>\n{}\n<</SYS>>\n\n{} [/INST]",
    "deepseek": "<\uff5cbegin\uff5c>{}<\uff5cUser\uff5c>{}<\uff5cAssistant\uff5c>",
    "gemma": "<bos><start_of_turn>user\n{}\n\n{}<end_of_turn>\n<start_of_turn>model\n",
    "mistral": "<s>[INST] {}\n\n{}[/INST]",
    "own tokens": "<start>system\n{}<stop>\n<start>user\n{}<stop>\n<start>assistant\n",
    "names": "System: {}\nUser: {}\nAssistant:",
}
SYSTEMS = "Be brief.", "Be kind.\n\nAlways.", "Be exact."
QUESTIONS = [f"What is {i}?\n\nAnswer in <a></a>" for i in range(30)]


def prompt(form, system, question):
    if FORMATS[form] is None:
        return [say("system", system), say("user", question)]
    return FORMATS[form].format(system, question)


def split_of(folder, form, systems=SYSTEMS, questions=QUESTIONS, **needs):
    path = folder / "prompts.jsonl"
    write_rows(path, [{"prompt": prompt(form, s, q)} for q in questions for s in systems])
    dataset = open_env_spec(EnvConfig(name=str(path))).dataset
    return split_dataset(path, dataset, Needs(reads_files=True, **needs))[1]


@pytest.mark.parametrize("form", list(FORMATS)[1:])
def test_templated_prompts_are_split_as_their_messages_are(tmp_path, form):
    split, expected = split_of(tmp_path, form), split_of(tmp_path, "messages")
    assert (len(split.ids["train"]), len(split.ids["eval"])) == (72, 6)
    for side, ids in expected.ids.items():
        assert split.ids[side].tolist() == ids.tolist()


@pytest.mark.parametrize("form", ["chatml", "gemma"])
def test_a_stock_question_is_a_task_under_each_templated_system_message(tmp_path, form):
    split = split_of(tmp_path, form, [f"Text {i}" for i in range(20)], ["Who?", "When?"])
    assert (len(split.ids["train"]), len(split.ids["eval"])) == (32, 8)


@pytest.mark.parametrize("data_form", ["messages", "chatml", "gemma"])
@pytest.mark.parametrize("form", ["messages", "llama3", "mistral"])
def test_a_data_file_leaves_out_held_out_questions_however_written(tmp_path, form, data_form):
    split, path = split_of(tmp_path, form, SYSTEMS[:1]), Path(tmp_path, "sft.jsonl")
    rows = [{"prompt": prompt(data_form, "Hush.", q), "completion": "4"} for q in QUESTIONS]
    write_rows(path, rows)
    left_out = [i for i, row in enumerate(read_rows(path)) if row_marks(row.record) & split.marks]
    assert left_out == split.ids["eval"].tolist()


def test_an_old_run_keeps_its_training_rows_and_is_told_of_the_overlap(tmp_path):
    split = split_of(tmp_path, "chatml", history=History(has_all_tasks=False))
    trained = {i // 3 for i in split.ids["train"]}
    assert len(split.ids["train"]) == 72
    assert len(trained) > 24
    assert split.held_out == TRAINING_TASKS or trained.isdisjoint(split.ids["eval"] // 3)


def test_ordinary_text_has_no_turns():
    assert readings("Rate this.\nUser: a\nAssistant: b") == []
    assert readings("What does <|im_start|>user\n mean?") == []
    assert readings("<|a|>" * 100 + "<|user|>a" + "<|a|>" * 100 + "b")[0][0]["content"][-1] == "b"
