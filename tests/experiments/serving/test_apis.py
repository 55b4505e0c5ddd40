"""The real SDKs against the server."""

import json
import random

import anthropic
import openai
import pytest

from support.models import PLAIN_TEMPLATE, REASONING_TEMPLATE, write_model
from support.serving import WEATHER, open_episode, post, recorded, scripted, trained_text, user
from turnax.experiments.models.model import read_model
from turnax.experiments.serving import replies
from turnax.experiments.serving.protocol import ChatReply, ChatRequest

CALLS = (
    "Let me look.\n"
    '<tool_call>{"name":"weather","arguments":{"b":1,"city":"Zürich"}}</tool_call>\n'
    '<tool_call>{"name":"weather"}</tool_call>'
)
OFFERED = [{"type": "function", "function": {"name": name}} for name in "ab"]
ANSWER = "It is 5 °C, hello.\nEND of it "


def script(context):
    return CALLS if "weather" in context and "cold" not in context else ANSWER


@pytest.fixture(scope="module", params=[PLAIN_TEMPLATE, REASONING_TEMPLATE], ids=["text", "tools"])
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    model = write_model(folder / "model", request.param, max_position_embeddings=1024)
    with scripted(model, script, record=folder / "kept") as server:
        yield server, folder / "kept", read_model(model).chat.tokenizer


def ask_openai(rollout, stream, **query):
    with openai.OpenAI(base_url=rollout.base_url, api_key=rollout.api_key) as client:
        if not stream:
            return client.chat.completions.create(model="m", **query)
        query["stream_options"] = {"include_usage": True}
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(model="m", stream=True, **query):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot


def ask_anthropic(rollout, stream, **query):
    query = {"model": "m", "max_tokens": 128_000 if stream else 1000} | query
    with anthropic.Anthropic(base_url=rollout.base_url, api_key=rollout.api_key) as client:
        if not stream:
            return client.messages.create(**query)
        with client.messages.stream(**query) as events:
            return events.get_final_message()


def check_one_row(served, rollout, usage):
    _, folder, tokenizer = served
    rollout.update_reward([0.25, 1], {"calls": 2}, success=True)
    episode = recorded(folder, rollout)
    (row,) = episode["rows"]
    assert trained_text(row, tokenizer) == [CALLS, ANSWER]
    assert len(row["tokens"]) == usage
    assert tokenizer.token_to_id("hello") not in row["tokens"]  # as tokenising it again would give
    assert (episode["rewards"], episode["success"], episode["end"]) == ([0.25, 1], True, "finished")
    assert episode["policy_version"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_on_the_openai_sdk_is_one_row(served, stream):
    rollout, messages = open_episode(served[0]), [user("And outside?")]
    choice = ask_openai(rollout, stream, messages=messages, tools=[WEATHER]).choices[0]
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me look.")
    assert [json.loads(c.function.arguments) for c in calls] == [{"b": 1, "city": "Zürich"}, {}]
    messages.append(choice.message)
    messages += [{"role": "tool", "tool_call_id": call.id, "content": "cold"} for call in calls]
    last = ask_openai(rollout, stream, messages=messages, tools=[WEATHER])
    assert (last.choices[0].finish_reason, last.choices[0].message.content) == ("stop", ANSWER)
    check_one_row(served, rollout, last.usage.total_tokens)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_on_the_anthropic_sdk_is_one_row_though_cache_markers_move(served, stream):
    rollout, marker = open_episode(served[0]), {"cache_control": {"type": "ephemeral"}}
    question = {"type": "text", "text": "And outside?"}
    query = {"system": "Be brief.", "tools": [{"name": "weather", "input_schema": {}}]}
    first = ask_anthropic(rollout, stream, messages=[user([question | marker])], **query)
    text, *uses = first.content
    assert (first.stop_reason, text.text) == ("tool_use", "Let me look.")
    assert [use.input for use in uses] == [{"b": 1, "city": "Zürich"}, {}]
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "cold"} for use in uses]
    said = {"role": "assistant", "content": first.content}
    messages = [user([question]), said, user([results[0], results[1] | marker])]
    last = ask_anthropic(rollout, stream, messages=messages, **query)
    assert (last.stop_reason, [block.text for block in last.content]) == ("end_turn", [ANSWER])

    with anthropic.Anthropic(base_url=served[0].url, api_key="none") as client:
        count = client.messages.count_tokens(model="m", messages=messages[:1], **query)
    assert count.input_tokens == first.usage.input_tokens
    check_one_row(served, rollout, last.usage.input_tokens + last.usage.output_tokens)


@pytest.mark.parametrize("stream", [False, True])
def test_stop_sequences_and_token_limits(served, stream):
    rollout, messages = open_episode(served[0]), [user("Hi")]
    stopped = ask_openai(rollout, stream, messages=messages, stop="END").choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("It is 5 °C, hello.\n", "stop")
    cut = ask_openai(rollout, stream, messages=messages, max_tokens=4).choices[0]
    assert (cut.message.content, cut.finish_reason) == ("It i", "length")
    other = ask_anthropic(rollout, stream, messages=messages, stop_sequences=["hello", "5"])
    assert (other.content[0].text, other.stop_reason) == ("It is ", "stop_sequence")
    assert (
        ask_anthropic(rollout, stream, messages=messages, max_tokens=4).stop_reason == "max_tokens"
    )


def test_text_is_streamed_in_pieces_and_plain_v1_records_nothing(served):
    server, folder, _ = served
    before = set(folder.rglob("*"))
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        chunks = client.chat.completions.create(model="m", messages=[user("Hi")], stream=True)
        pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
        assert [model.id for model in client.models.list()] == ["model"]
    assert ("".join(pieces), len(pieces) > 10) == (ANSWER, True)
    assert set(folder.rglob("*")) == before


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("words", [600, 1_000_000])
def test_an_overflow_has_each_apis_shape(served, stream, words):
    rollout, messages = open_episode(served[0]), [user("w " * words)]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 1024") as caught:
        ask_openai(rollout, stream, messages=messages)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
        ask_anthropic(rollout, stream, messages=messages)
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    rollout.update_reward(0)
    assert "rollout.max_tokens (1024)" in recorded(served[1], rollout)["error"]  # it had no turn


@pytest.mark.parametrize("route", ["chat/completions", "messages"])
@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b"{", 400, "not valid JSON"),
        (b"\xff\xfe", 400, "UTF-8"),
        (b"[" * 100_000, 400, "deep"),
        (b" " * 8_000_001, 413, "8,000,000 bytes"),
        ([], 400, "JSON object"),
        ({}, 400, "messages"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "wizard", "content": ""}]}, 400, "role"),
        ({"messages": [user([{"type": "image", "source": {}}])]}, 400, "only text"),
        ({"messages": [user("a"), {"role": "assistant", "content": "b"}]}, 400, "assistant"),
        ({"messages": [user("a")], "max_tokens": 0}, 400, "max_tokens"),
        ({"messages": [user("a")], "temperature": float("nan")}, 400, "temperature"),
        ({"messages": [user("a")], "tools": [{}]}, 400, "tools[0].name"),
        ({"messages": [user("a")], "stop": [1], "stop_sequences": [""]}, 400, "stop"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_request_is_refused_by_name(served, route, body, status, named):
    response = post(f"{served[0].url}/v1/{route}", body)
    assert response.status_code == status
    assert named in response.json()["error"]["message"]
    assert (response.json().get("type") == "error") == (route == "messages")


def test_no_value_in_any_place_of_a_request_gets_a_5xx(served):
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    said = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "x"}]}
    shared = {"max_tokens": 1, "stream": False, "tool_choice": "auto", "model": "m", "seed": 1}
    bodies = {
        "chat/completions": {"messages": [user("a"), said, user("b")], "tools": [WEATHER]},
        "messages": {
            "messages": [user("a"), {"role": "assistant", "content": [use]}, user([result])],
            "tools": [{"name": "f", "input_schema": {}}],
        },
    }

    def spoilt(value):
        yield from (None, -1, "\ud800", [[]], {"type": []})
        for key in value if isinstance(value, dict) else ():
            yield from (value | {key: other} for other in spoilt(value[key]))
        for i in range(len(value)) if isinstance(value, list) else ():
            yield from ([*value[:i], other, *value[i + 1 :]] for other in spoilt(value[i]))

    statuses = {
        post(f"{served[0].url}/v1/{route}", other).status_code
        for route, body in bodies.items()
        for other in spoilt(body | shared)
    }
    assert statuses == {200, 400}


@pytest.mark.parametrize(
    ("text", "content", "names"),
    [
        ('{"name": "a", "parameters": {"x": 1}}', "", ["a"]),
        ('Sure.\n{\n "name": "a",\n "arguments": {}\n}\n', "Sure.", ["a"]),
        ('{"name": "a"}\n{"name": "b"}', "", ["a", "b"]),
        ('{"name": "a", "arguments": {', None, []),
        ('{"name": "Ada", "age": 3}', None, []),
        ('<tool_call>{"name": "a", "arguments": 1}</tool_call>', None, []),
    ],
)
def test_which_text_is_a_call(text, content, names):
    message, _ = replies.as_message(text, ChatRequest("", [], OFFERED))
    assert message["content"] == (text if content is None else content)
    assert [call["function"]["name"] for call in message.get("tool_calls", ())] == names
    assert replies.as_message(text, ChatRequest("", [], [WEATHER]))[0]["content"] == text


@pytest.mark.parametrize("tools", [OFFERED, []], ids=["tools", "none"])
def test_what_has_been_streamed_is_always_the_start_of_the_reply(tools):
    pieces = ["a", " ", "\n", "EN", "D", "E", "<tool_call>", "</tool_call>", '{"name":"a"}', "{"]
    pieces += ["<think>", "</think>"]
    rng, query = random.Random(0), ChatRequest("", [], tools, stop=["END", "a\n "])
    for _ in range(2000):
        text = rng.choice(["", "<think>"]) + "".join(rng.choices(pieces, k=8))
        message, _ = replies.as_message(replies.cut_at_stop(text, query.stop)[0], query)
        reply = ChatReply(message, 0, 0, False, None)
        for reasoning, content in (replies.settled(text[:i], query) for i in range(len(text))):
            assert reply.reasoning.startswith(reasoning), text
            assert reply.content.startswith(content), text
