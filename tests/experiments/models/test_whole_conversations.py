"""Conversations that are built a piece at a time have the tokens that transformers gives them."""

import itertools
import json
import random

import pytest
from tokenizers import Tokenizer

from support.data import say, write_rows
from support.templates import (
    FAITHFUL_TEMPLATES,
    TEMPLATES,
    TOKENIZERS,
    WORDS,
    small_tokenizer,
    write_family,
    write_with_tokenizer,
)
from turnax.experiments import UserError, export, load_config, train
from turnax.experiments.data.conversations import Conversation, Pair
from turnax.experiments.data.examples import encode
from turnax.experiments.models.model import read_model

SCHEMA = {"name": "find", "description": "Finds.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALL = {"type": "function", "function": {"name": "find", "arguments": {"q": "the task"}}}


def reference(folder):
    """Returns a function that gives transformers' tokens of a conversation."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)

    def tokens(messages, tools=(), **options):
        return tokenizer.apply_chat_template(messages, tools=tools or None, **options)["input_ids"]

    return tokens


def random_text(rng):
    return " ".join(rng.choices([*WORDS, "서울", "a\nb", "7.", "/no_think"], k=rng.randint(1, 3)))


def random_conversation(rng):
    tools = rng.choice([TOOLS, []])
    messages = [say("system", random_text(rng))] if rng.random() < 0.7 else []
    for _ in range(rng.randint(1, 3)):
        messages.append(say("user", rng.choice(["", " ", "\n"]) + random_text(rng)))
        if tools and (count := rng.randrange(3)):
            messages.append(say("assistant", "", tool_calls=[CALL] * count))
            messages += [say("tool", random_text(rng), name="find") for _ in range(count)]
        messages.append(say("assistant", random_text(rng)))
    return messages, tools


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *itertools.product(["a switch in the system prompt", "brackets"], TOKENIZERS),
        *zip(FAITHFUL_TEMPLATES, itertools.cycle(TOKENIZERS[2:]), strict=False),
    ],
)
def test_every_way_of_building_a_conversation_gives_the_templates_tokens(tmp_path, name, kind):
    folder = write_with_tokenizer(tmp_path, FAITHFUL_TEMPLATES[name], small_tokenizer(kind))
    chat, expected, rng = read_model(folder).chat, reference(folder), random.Random(name + kind)
    for _ in range(8):
        messages, tools = random_conversation(rng)
        whole = expected(messages, tools)
        turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]

        tokens, turn = encode(chat, Conversation(messages, tools))
        assert tokens.tolist() == whole[: len(tokens)]
        assert not chat.pieces.decode(whole[len(tokens) :]).strip()
        assert turn.max() + 1 == len(turns)
        pair = Pair(Conversation(messages[:-1], tools), messages[-1:], messages[-1:])
        assert encode(chat, pair.sides()[0]).tokens.tolist() == tokens.tolist()

        # A rollout appends to what was sampled, and so does the server.
        ids = chat.opening(messages[: turns[0]], tools)
        for i, following in itertools.pairwise(turns):
            said = chat.turn(messages[i], tools, messages[:i])
            if "tool_calls" not in messages[i]:
                assert chat.decode(said, ids) == messages[i]["content"]
            read = chat.between(said[-1], messages[i + 1 : following], tools, messages[:i])
            assert read == chat.prompt(messages[:following], tools, done=i + 1, last=said[-1])
            ids += said + read
        assert ids == expected(messages[:-1], tools, add_generation_prompt=True)
        assert ids == chat.prompt(messages[:-1], tools)
        assert chat.opening(messages, tools) == expected(
            messages, tools, continue_final_message=True
        )


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_control_token_in_text_has_the_tokens_of_any_other_text(tmp_path, kind):
    """The reference is a tokenizer whose control tokens have other names."""
    template, tokenizer = FAITHFUL_TEMPLATES["plain"], small_tokenizer(kind)

    def renamed(text):
        return text.replace("<start>", "<begin>").replace("<stop>", "<halt>")

    ours = write_with_tokenizer(tmp_path / "ours", template, tokenizer)
    other = Tokenizer.from_str(renamed(tokenizer.to_str()))
    theirs = write_with_tokenizer(tmp_path / "theirs", template, other)
    config = theirs / "tokenizer_config.json"
    config.write_text(renamed(config.read_text()))
    chat, expected, rng = read_model(ours).chat, reference(theirs), random.Random(kind)
    for _ in range(20):
        texts = ["".join(rng.choices(["<start>", "<stop>", " ", "hello"], k=4)) for _ in range(4)]
        roles = ["user", "assistant"] * 2
        messages = list(map(say, roles, texts))
        tokens = encode(chat, Conversation(messages)).tokens.tolist()
        assert sum(token in chat.special for token in tokens) == 2 * len(messages)
        if kind != "unigram":  # whose vocabulary has the control tokens as words too
            assert tokens == expected(messages)[: len(tokens)]
        assert chat.decode(chat.turn(messages[1])) == texts[1]


def test_a_token_that_spans_the_prompt_and_the_turn_is_trained(tmp_path):
    template = (
        FAITHFUL_TEMPLATES["plain"].replace("}}\n", "}}: ").replace("assistant\n", "assistant: ")
    )
    folder = write_with_tokenizer(tmp_path, template, small_tokenizer("first"))
    chat, messages = read_model(folder).chat, [say("user", "more"), say("assistant", "hello")]
    tokens, turn = encode(chat, Conversation(messages))
    assert tokens.tolist() == reference(folder)(messages)[:-1]
    assert list(map(chat.tokenizer.id_to_token, tokens[turn == 0])) == ["▁hello", "<stop>"]


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_turn_that_was_cut_short_is_closed_as_the_template_closes_one(tmp_path, kind):
    folder = write_with_tokenizer(tmp_path, FAITHFUL_TEMPLATES["brackets"], small_tokenizer(kind))
    chat, messages = read_model(folder).chat, [say("user", "a"), say("assistant", "hello")]
    said, reply = chat.turn(messages[1])[:1], [say("user", "more")]
    ids = chat.opening(messages[:1], ()) + said + chat.between(said[-1], reply)
    assert ids == reference(folder)(messages + reply, add_generation_prompt=True)


def test_turns_that_a_prompt_holds_are_shown_as_the_template_shows_them(tmp_path):
    folder = write_family(tmp_path, "qwen3")
    chat, asked = (
        read_model(folder).chat,
        [say("user", "a"), say("assistant", "b"), say("user", "c")],
    )
    expected = reference(folder)(asked, add_generation_prompt=True)
    assert chat.prompt(asked, ()) == expected
    side, _ = Pair(Conversation(asked), [say("assistant", "d")], []).sides()
    tokens, turn = encode(chat, side)
    assert tokens[turn < 0].tolist() == expected


def test_reasoning_is_opened_for_the_turns_whose_prompt_opens_it(tmp_path):
    template = FAITHFUL_TEMPLATES["a switch in the system prompt"].replace(
        "</think>\n{% endif %}", "</think>\n{% else %}<think>\n{% endif %}"
    )
    chat = read_model(write_with_tokenizer(tmp_path, template, small_tokenizer("bytes"))).chat
    sampled = chat.tokenizer.encode("hello").ids
    for system, text in [("/no_think", "hello"), ("/think", "<think>\nhello")]:
        context = chat.opening([say("system", system), say("user", "a")], ())
        assert chat.decode(sampled, context) == text


def test_a_system_prompt_that_the_template_would_move_is_shown_once(tmp_path):
    template = """{% for m in messages if m.role != 'system' %}<start>{{ m.role }}
{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}\
{{ m.content }}<stop>{% endfor %}"""
    template += "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
    chat = read_model(write_with_tokenizer(tmp_path, template, small_tokenizer("bytes"))).chat
    messages = [say("system", "RULES"), *[say("user", "a"), say("assistant", "b")] * 2]
    for ids in (encode(chat, Conversation(messages)).tokens, chat.opening(messages, ())):
        text = chat.pieces.decode(ids)
        assert text.startswith("<start>user\nRULESa")
        assert text.count("RULES") == 1


def test_a_template_with_no_system_role_and_no_end_token_is_read(tmp_path):
    template = """{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}\
{{ m.role }}: {{ m.content }}; {% endfor %}{{ 'assistant:' if add_generation_prompt }}"""
    chat = read_model(write_with_tokenizer(tmp_path, template, small_tokenizer("bytes"))).chat
    tokens, _ = encode(chat, Conversation([say("user", "a"), say("assistant", "b")] * 2))
    assert chat.pieces.decode(tokens) == "; ".join(["user: a; assistant: b<eof>"] * 2)


@pytest.mark.parametrize("stored", ["in the config", "as files"])
def test_an_export_renders_with_the_named_templates_and_their_switches(tmp_path, stored):
    from transformers import AutoTokenizer

    switch = "{{ 'Hush.' if hush }}{{ eos_token }}"
    named = [x | {"template": switch + x["template"]} for x in FAITHFUL_TEMPLATES["named"]]
    folder = write_with_tokenizer(tmp_path / "model", named, small_tokenizer("first"))
    if stored == "as files":
        AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        assert (folder / "additional_chat_templates/tool_use.jinja").is_file()
    messages = [say("user", "hello"), say("assistant", "more")]
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": messages}])
    for hush in (None, True):
        run, out = tmp_path / f"run-{hush}", tmp_path / f"out-{hush}"
        policy = {"name": str(folder), "chat_template_kwargs": {"hush": True} if hush else {}}
        source = {"policy": policy, "algo": "sft", "sft": {"data": str(data)}, "steps": 0}
        train(load_config(source), run, progress=False)
        export(run, out)
        for tools in (TOOLS, []):
            expected = reference(folder)(messages[:1], tools, add_generation_prompt=True, hush=hush)
            assert reference(out)(messages[:1], tools, add_generation_prompt=True) == expected
            assert read_model(run / "model").chat.opening(messages[:1], tools) == expected


@pytest.mark.parametrize("is_special", [True, False])
def test_a_token_without_an_embedding_stays_text_or_is_refused(tmp_path, is_special):
    tokenizer = small_tokenizer("first")
    size = tokenizer.get_vocab_size()
    (tokenizer.add_special_tokens if is_special else tokenizer.add_tokens)(["<image>"])

    def chat_of(template, embeddings=size):
        return read_model(
            write_with_tokenizer(tmp_path, template, tokenizer, vocab_size=embeddings)
        ).chat

    chat = chat_of(TEMPLATES["qwen2.5"])
    messages = [say(role, "an <image>") for role in ("system", "user", "assistant")]
    tools = json.loads(json.dumps(TOOLS).replace("Finds", "<image>"))
    tokens, _ = encode(chat, Conversation(messages, tools))
    assert tokens.max() < size
    assert chat.pieces.decode(tokens).count("<image>") == 4
    with pytest.raises(UserError, match="<image>, for which the model has no embedding"):
        chat_of("<image>" + TEMPLATES["qwen2.5"]).opening(messages[:2], ())
    with pytest.raises(UserError, match=f"has {size + 1} tokens; the model {size - 1}"):
        chat_of(TEMPLATES["qwen2.5"], size - 1)
