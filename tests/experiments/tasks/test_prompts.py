"""What the policy reads in a dataset's rollouts, and the limits on it."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from tokenizers import processors

from support.data import say, write_rows
from support.endpoint import serving
from support.runs import toy_config
from support.templates import FAITHFUL_TEMPLATES, TEMPLATES, small_tokenizer, write_with_tokenizer
from turnax.algos.trajectory import End
from turnax.experiments import UserError, load_config, train
from turnax.experiments.config.schema import RolloutConfig, SFTConfig
from turnax.experiments.data.checking import convert_data
from turnax.experiments.data.examples import encode, read_examples
from turnax.experiments.evaluation.checklist.variations import with_rewritten
from turnax.experiments.evaluation.policies.endpoint import EndpointPolicy
from turnax.experiments.models.control_tokens import ControlTokens
from turnax.experiments.models.endpoint import Client, Reply, named_client
from turnax.experiments.models.model import read_model
from turnax.experiments.rollout.request import RolloutRequest
from turnax.experiments.tasks import tokenized as tokenized_module
from turnax.experiments.tasks.datasets.completions import completion_of
from turnax.experiments.tasks.datasets.templated import check_only_messages
from turnax.experiments.tasks.episode import Start
from turnax.experiments.tasks.guard import GuardedEnv
from turnax.experiments.tasks.runner import EnvRunner
from turnax.experiments.tasks.samples import sample_texts
from turnax.experiments.tasks.sources import open_environment
from turnax.experiments.tasks.token_runner import TokenRunner
from turnax.experiments.tasks.tokenized import TokenizedEnv, text_limits
from turnax.experiments.training.demonstrations import Segment

FUNCTIONS = '''
def stock(shelf: int) -> int:
    """Counts."""
    return 730 + shelf

def flat(completions, **_):
    return [0.0] * len(completions)
'''
CALLS = [{"function": {"name": "stock", "arguments": {"shelf": shelf}}} for shelf in (1, 2)]
CALLING, ANSWER = say("assistant", "", tool_calls=CALLS), say("assistant", " hello")
RESULTS = [say("tool", text, name="stock") for text in ("731", "732")]
TEMPLATED = "<start>system\nrules<stop>\n<start>user\n{}<stop>\n<start>assistant\nFirst,"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(FUNCTIONS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokenizer begins a text with `<eof>`, as many do with a token of their own."""
    tokenizer = small_tokenizer("first")
    tokenizer.post_processor = processors.TemplateProcessing("<eof> $A", None, [("<eof>", 0)])
    template = FAITHFUL_TEMPLATES["a switch in the system prompt"]
    return write_with_tokenizer(tmp_path_factory.mktemp("model"), template, tokenizer)


@pytest.fixture(scope="module")
def model(folder):
    return read_model(folder)


@pytest.fixture(scope="module")
def reference(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def config_of(prompts, *overrides):
    write_rows(Path("train.jsonl"), [{"prompt": prompt} for prompt in prompts])
    write_rows(Path("eval.jsonl"), [{"prompt": "held out"}])
    env = {"name": "train.jsonl", "eval_tasks": "eval.jsonl", "reward": "own.py:flat"}
    return load_config({"env": env, "policy": "tiny", "algo": "grpo"}, overrides)


def spec_of(prompts, *overrides):
    return open_environment(config_of(prompts, *overrides))


def play(model, spec, turns=(), task=0, split="train", **limits):
    tokenized = TokenizedEnv(model, spec, RolloutConfig(**limits))
    with GuardedEnv(spec, 60) as env:
        runner = TokenRunner(env, tokenized).reset(Start(split, task, 0))
        return runner.run(runner.action(model.chat.turn(turn)) for turn in turns).episode


@pytest.mark.parametrize("history", [None, 1])
def test_each_call_has_its_own_result(model, reference, history):
    asked = [say("system", "/no_think"), say("user", "more")]
    spec = spec_of([asked], "env.tools=own.py:stock")
    episode = play(model, spec, [CALLING, CALLING, ANSWER], history=history)
    shown = [*asked, *[CALLING, *RESULTS] * (history or 2)]
    expected = reference.apply_chat_template([*shown, ANSWER], spec.tools)["input_ids"][:-1]
    assert episode.rows[-1].tokens[: len(expected)] == expected
    assert encode(model.chat, episode.rows[-1].conversation).tokens.tolist() == expected
    assert episode.texts[2] == "731\n732"
    if history is None:
        assert Segment(episode, range(1)).conversation().messages[3:] == RESULTS


def test_a_check_that_rewrites_observations_rewrites_each_result(model):
    spec = with_rewritten(spec_of(["a"], "env.tools=own.py:stock"), observation="<{}>".format)
    assert [m["content"] for m in play(model, spec, [CALLING]).messages[2:]] == ["<731>", "<732>"]


def test_an_endpoint_gets_a_result_for_each_of_its_calls():
    reply = {"role": "assistant", "content": None}
    functions = [{"name": "stock", "arguments": json.dumps({"shelf": i})} for i in (1, 2)]
    reply["tool_calls"] = [{"id": "a", "type": "function", "function": x} for x in functions]
    config = config_of(["a"], "env.tools=own.py:stock", "env.max_turns=2")
    with serving(lambda _: reply) as (name, requests):
        policy = EndpointPolicy(named_client(name, config.endpoint), config.rollout)
        request = RolloutRequest("train", np.zeros(1, int), 1, 0.0, (0,))
        policy.roll_out(open_environment(config), request, config.rollout)
    _, turn, *results = requests[-1]["messages"]
    assert [m["content"] for m in results] == ["731", "732"]
    assert [m["tool_call_id"] for m in results] == [call["id"] for call in turn["tool_calls"]]


def test_an_endpoints_default_limit_leaves_out_each_rows_system_message(monkeypatch):
    def ask(self, messages, *_, **__):
        return Reply("b", sum(len(message["content"]) for message in messages), 1, False)

    monkeypatch.setattr(Client, "ask", ask)
    config = config_of([[say("system", x), say("user", "a")] for x in ("hi", "#" * 1100)])
    with serving(lambda _: ANSWER) as (name, _):
        policy = EndpointPolicy(named_client(name, config.endpoint), config.rollout)
        spec = open_environment(config)
        agent = policy.agent(spec, text_limits(spec, config.rollout), 0.0)
        with GuardedEnv(spec, 60) as env:
            runner = EnvRunner(env, 1).reset(Start("train", 1, 0))
            assert runner.run(agent(runner, None)).episode.end == End.FINISHED


def test_rows_whose_conversations_begin_differently_each_get_their_own_start(tmp_path):
    from transformers import AutoTokenizer

    header = "<start>mode: {{ 'quiet' if '/no_think' in messages[0].content }}.<stop>"
    template = FAITHFUL_TEMPLATES["plain"].replace("{{ m.role }}", "{{ m.role }}<eof>")
    user = say("user", "a")
    for start, prompts in [
        (header, [[say("system", text), user] for text in ("b", "/no_think")]),
        ("", [[user], [say("assistant", "hello"), user]]),
    ]:
        folder = write_with_tokenizer(tmp_path / "m", start + template, small_tokenizer("bytes"))
        render, spec = AutoTokenizer.from_pretrained(folder).apply_chat_template, spec_of(prompts)
        for task, row in enumerate(spec.dataset.tasks["train"]):
            expected = render(row.messages, add_generation_prompt=True)["input_ids"]
            assert play(read_model(folder), spec, task=task).rows[0].tokens == expected


@pytest.mark.parametrize("start", ["", "<eof>"])
def test_a_templated_prompt_is_read_as_it_is(model, reference, start):
    prompts = [TEMPLATED.format(i) for i in range(3)]
    spec = spec_of([start + prompt for prompt in prompts])
    for task, prompt in enumerate(prompts):
        episode = play(model, spec, [ANSWER], task)
        expected = reference(prompt)["input_ids"]
        assert episode.rows[0].tokens[: episode.rows[0].turn.index(0)] == expected
        assert episode.texts[1] == " hello"
    with pytest.raises(UserError, match="cannot be written to a file"):
        Segment(episode, range(1)).conversation()
    held_out = reference.apply_chat_template([say("user", "held out")], add_generation_prompt=True)
    assert play(model, spec, split="eval").rows[0].tokens == held_out["input_ids"]


def examples_of(model, rows, **options):
    write_rows(Path("data.jsonl"), rows)
    return read_examples("data.jsonl", model, SFTConfig(), pairs="chosen" in rows[0], **options)


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": TEMPLATED.format("a"), "completion": " hello"}, {}),
        ({"prompt": TEMPLATED.format("a"), "completion": " hello<stop>\n"}, {}),
        ({"instruction": TEMPLATED.format("a"), "input": "", "output": " hello"}, {}),
        ({"prompt": TEMPLATED.format("a"), "chosen": [ANSWER], "rejected": " no"}, {}),
        ({"prompt": "User: a\nAssistant:", "completion": " hello"}, {"templated": True}),
    ],
)
def test_a_data_file_goes_on_from_a_templated_prompt(model, reference, row, options):
    tokens, turn = examples_of(model, [row], **options)[0]
    prompt = next(iter(row.values()))
    assert tokens[turn < 0].tolist() == reference(prompt)["input_ids"]
    assert tokens.tolist() == reference(prompt + " hello<stop>")["input_ids"]


def test_a_pair_of_whole_templated_texts_goes_on_from_what_they_share(model, reference):
    sides = {key: f"{TEMPLATED.format('a')} {key}<stop>" for key in ("chosen", "rejected")}
    for (tokens, _), text in zip(examples_of(model, [sides]), sides.values(), strict=True):
        assert tokens.tolist() == reference(text)["input_ids"]


def test_one_row_of_a_data_file_cannot_bring_in_control_tokens(model):
    rows = [{"prompt": text, "completion": "b"} for text in (TEMPLATED.format("a"), "plain")]
    expected = model.chat.opening([say("user", rows[0]["prompt"])], ())
    for tokens, turn in (
        examples_of(model, rows)[0],
        examples_of(model, rows[:1], templated=False)[0],
    ):
        assert tokens[turn < 0].tolist() == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"system": "Hush"}, "'system' cannot be added"),
        ({"completion": [CALLING, *RESULTS, ANSWER]}, "takes one answer"),
        ({"completion": "a<stop>\n<start>user\nb"}, "goes on after the end of its turn"),
        ({"prompt": "<|user|>a<|assistant|>"}, "not as this policy's are"),
    ],
)
def test_a_templated_row_that_cannot_be_trained_on_is_refused(model, keys, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        examples_of(model, [{"prompt": TEMPLATED.format("a"), "completion": "b"} | keys])


def test_templated_prompts_are_not_converted_to_messages():
    write_rows(Path("data.jsonl"), [{"prompt": "<|user|>a<|assistant|>", "completion": "b"}])
    with pytest.raises(UserError, match="templated twice"):
        convert_data("data.jsonl", "out.jsonl")


@pytest.mark.parametrize("is_templated", [False, True])
@pytest.mark.parametrize(
    ("begun", "is_open"),
    [("<think>\n", True), ("<think>" + "so " * 40, True), ("<think>a</think>", False), ("", False)],
)
def test_no_call_is_run_in_reasoning_that_the_prompt_opened(model, is_templated, begun, is_open):
    question = "Begin with <think>"
    text = TEMPLATED.format(question).replace("First,", begun)
    prompt = text if is_templated else [say("user", question), say("assistant", begun)]
    spec = spec_of([prompt], "env.tools=own.py:stock")
    episode = play(model, spec, [CALLING])
    assert episode.metrics["calls"] == (0 if is_open else 2)
    said = completion_of(spec.dataset.tasks["train"][0], episode, spec.dataset.tools).messages[0]
    assert (said["content"], "reasoning_content" in said) == ("", is_open)
    if not is_templated:
        assert episode.messages[1]["content"].count("<think>") == begun.count("<think>")


@pytest.mark.parametrize("name", ["qwen2.5", "r1-distill"])
def test_the_reasoning_of_a_begun_answer_is_kept(tmp_path, name):
    folder = write_with_tokenizer(tmp_path / "m", TEMPLATES[name], small_tokenizer("bytes"))
    spec = spec_of([[say("user", "a"), say("assistant", "So", reasoning_content="why")]])
    model = read_model(folder)
    text = model.chat.pieces.decode(play(model, spec).rows[0].tokens)
    assert text.endswith("assistant\n<think>\nwhy\n</think>\n\nSo")


@pytest.mark.parametrize("is_templated", [False, True])
def test_the_default_limit_has_room_for_each_rows_system_message(model, is_templated):
    prompts = [
        TEMPLATED.format("a").replace("rules", x)
        if is_templated
        else [say("system", x), say("user", "a")]
        for x in ("hi", "#" * 1100, "#" * 50_000)
    ]
    model, spec = dataclasses.replace(model, context_length=4096), spec_of(prompts)
    ends = [play(model, spec, [ANSWER], task).end for task in range(3)]
    assert ends == [End.FINISHED, End.FINISHED, End.ENV_ERROR]
    assert 2100 < TokenizedEnv(model, spec, RolloutConfig()).limits.max_tokens < 2200


def test_what_templated_prompts_share_is_computed_once(model):
    config = config_of([TEMPLATED.format(i) for i in range(10)], "env.eval_tasks=null")
    prefix = TokenizedEnv(model, open_environment(config), RolloutConfig()).prefix
    assert model.chat.pieces.decode(prefix) == "<eof><start>system\nrules<stop>\n<start>"


@pytest.mark.parametrize(
    ("prompts", "overrides"),
    [
        ([TEMPLATED.format("a"), "an ordinary question"], []),
        ([f"What does this mean? {TEMPLATED.format(i)}" for i in range(3)], []),
        ([[say("user", TEMPLATED.format("a"))]], ["env.templated=true"]),
        ([TEMPLATED.format("a")], ["env.templated=false"]),
    ],
)
def test_other_text_stays_text(model, prompts, overrides):
    spec = spec_of(prompts, *overrides)
    tokens = play(model, spec).rows[0].tokens
    assert tokens == model.chat.opening([say("user", spec.dataset.tasks["train"][0].question)], ())
    assert sum(token in model.chat.special for token in tokens) == 3


def test_any_text_can_be_declared_templated(model, reference):
    episode = play(model, spec_of(["Q: more? A:"], "env.templated=true"))
    assert episode.rows[0].tokens == reference("Q: more? A:")["input_ids"]


def test_the_policy_goes_on_with_an_answer_that_the_prompt_began(model, reference):
    begun = [say("user", "more"), say("assistant", "First,")]
    spec = spec_of([begun], "env.tools=own.py:stock")
    episode = play(model, spec, [CALLING | {"content": " a"}, CALLING, ANSWER], history=1)
    first, last = episode.rows[0], episode.rows[-1]
    expected = reference.apply_chat_template(begun, spec.tools, continue_final_message=True)
    assert first.tokens[: first.turn.index(0)] == expected["input_ids"]
    assert episode.texts[1].startswith(" a<tool_call>")
    assert first.conversation.messages[1] == say("assistant", "First," + episode.texts[1])
    assert "First," not in model.chat.pieces.decode(last.tokens) + json.dumps(episode.messages)


@pytest.mark.parametrize(
    ("prompts", "overrides", "message"),
    [
        (["<|user|>a<|assistant|>", "<|user|>b<|assistant|>"], [], "set env.templated"),
        ([TEMPLATED.format("a")], ["env.system_prompt=Hush"], "env.system_prompt cannot"),
        ([TEMPLATED.format("a")], ["env.tools=own.py:stock"], "rollout.history needs"),
        ([[say("assistant", "a")]], [], "must end with a user's message"),
        ([[say("user", "a"), CALLING]], [], "must end with a user's message"),
        (["a long story " * 99] * 3, [], r"leaves none of rollout.max_tokens \(99\)"),
    ],
)
def test_prompts_that_cannot_be_used_are_refused(model, prompts, overrides, message):
    with pytest.raises(UserError, match=message):
        play(model, spec_of(prompts, *overrides), history=1, max_tokens=99)


@pytest.mark.parametrize("prompt", ["<|user|>a", [say("user", "a"), say("assistant", "b")]])
def test_an_endpoint_is_not_given_a_prompt_to_go_on_from(prompt):
    with pytest.raises(UserError, match=r"templated|cannot go on"):
        check_only_messages(spec_of([prompt]).dataset)


def test_overlong_rows_are_lost_wherever_they_come(model):
    spec = spec_of([*(f"{i} {'a long story ' * 99}" for i in range(40)), "short"])
    assert play(model, spec, max_tokens=99).error.endswith("rollout.max_tokens (99)")
    assert play(model, spec, [ANSWER], task=40, max_tokens=99).end == End.FINISHED
    assert play(dataclasses.replace(model, context_length=90), spec).error.endswith("context (90)")


def test_tasks_that_fail_to_reset_are_only_lost(model):
    spec = spec_of([f"task {i}" for i in range(20)])

    def fail_unless_last(prompt):
        return prompt if prompt == "task 19" else 1 / 0

    spec = with_rewritten(spec, task=fail_unless_last)
    assert play(model, spec, [ANSWER], task=19).end == End.FINISHED
    assert sample_texts(spec, None, 60) == ["task 19"]
    with pytest.raises(UserError, match="failed to reset: ZeroDivisionError"):
        play(model, with_rewritten(spec, task=lambda _: 1 / 0))


@pytest.mark.parametrize(
    "earlier",
    [
        [say("system", "word " * 50_000)],
        [say("user", "a"), say("assistant", "word " * 50_000)],
        [say("user", "a"), CALLING, say("tool", "word " * 50_000)],
        [say("user", "word " * 50), say("assistant", "word " * 50)] * 500,
    ],
)
def test_a_huge_earlier_message_is_never_tokenised_whole(folder, monkeypatch, earlier):
    sizes, encode_text = [], ControlTokens.encode
    monkeypatch.setattr(
        ControlTokens, "encode", lambda own, text: sizes.append(len(text)) or encode_text(own, text)
    )
    model = read_model(folder)
    spec = spec_of([[*earlier, say("user", "b")], "short"])
    assert play(model, spec, max_tokens=99).end == End.ENV_ERROR
    assert play(model, spec).end == End.ENV_ERROR
    if len(earlier) == 1:
        with pytest.raises(UserError, match="the system prompt and the tools take"):
            play(model, dataclasses.replace(spec_of(["a"]), system_prompt="word. " * 50_000))
    assert max(sizes) < 50_000


@pytest.mark.parametrize(("turns", "history", "shown"), [(1, None, 1), (5, None, 5), (5, 1, 2)])
def test_the_default_context_has_room_for_the_turns_that_were_asked_for(turns, history, shown):
    spec, config = spec_of(["a"]), RolloutConfig(max_turns=turns, history=history)
    assert text_limits(spec, config).max_tokens == 1024
    limits = text_limits(spec, dataclasses.replace(config, turn_tokens=1500))
    assert (limits.turn_tokens, limits.max_tokens) == (1500, 1024 + shown * 1500)


def test_the_warning_names_the_limit_that_cut_the_turns(caplog):
    limits = "rollout.turn_tokens=30", "rollout.max_tokens=20", "steps=1"
    rows = train(toy_config("Ascii", *limits), "run", progress=False)
    assert rows[-1]["rollout/out_of_room_turns"] == rows[-1]["rollout/truncated_turns"] > 0.5
    assert "raise rollout.max_tokens" in caplog.text
    assert "turn_tokens" not in caplog.text


@pytest.mark.slow
def test_a_run_that_began_under_a_smaller_default_resumes(monkeypatch):
    overrides = "rollout.max_tokens=null", "replay.episodes=8", "rl.lag=1", "monitor.tasks=0"
    monkeypatch.setattr(tokenized_module, "EPISODE_TOKENS", 8)
    first = train(toy_config("Ascii", *overrides, "steps=1"), "run", progress=False)
    monkeypatch.setattr(tokenized_module, "EPISODE_TOKENS", 24)
    rows = train(toy_config("Ascii", *overrides, "steps=2"), "run", progress=False)
    assert (first[-1]["step"], rows[-1]["step"]) == (1, 2)
    assert rows[-1]["replay/stored"] > 0
