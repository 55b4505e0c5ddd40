"""Reasoning in replies, and what the server does with each field of a request."""

import json

import anthropic
import openai
import pytest

from support.serving import WEATHER, open_episode, post, recorded, scripted, user
from support.templates import write_family

CALL = '<tool_call>{"name": "weather", "arguments": {"city": "%s"}}</tool_call>'
REASONING = f"Perhaps {CALL % 'Bern'} END?"
# A value for each field that would change a reply, and that the server has no way to honour.
REFUSED = {
    "chat/completions": {
        "audio": {"format": "wav"},
        "frequency_penalty": 0.5,
        "function_call": "auto",
        "functions": [{"name": "f"}],
        "logit_bias": {"1": 100},
        "modalities": ["audio"],
        "moderation": {"model": "m"},
        "n": 129,
        "presence_penalty": 1,
        "reasoning_effort": "low",
        "response_format": {"type": "json_object"},
        "tool_choice": {"type": "allowed_tools"},
        "top_logprobs": 2,
        "top_p": 0.5,
        "verbosity": "low",
        "web_search_options": {},
        "min_p": 0.1,
    },
    "responses": {
        "access_programs": {"a": 1},
        "background": True,
        "background_options": {"a": 1},
        "image": {"a": 1},
        "storage_routing": {"a": 1},
        "context_management": [{"type": "compaction"}],
        "conversation": "c",
        "moderation": {"model": "m"},
        "previous_response_id": "resp_0",
        "prompt": {"id": "p"},
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "json_object"}},
        "tool_choice": "required",
        "tools": [{"type": "web_search"}],
        "top_p": 0.5,
        "truncation": "auto",
    },
    "messages": {
        "container": "c",
        "output_config": {"effort": "low"},
        "tool_choice": {"type": "any"},
        "tools": [{"type": "bash_20250124", "name": "bash"}],
        "top_k": 5,
    },
}
ACCEPTED = {
    "chat/completions": "messages model max_completion_tokens max_tokens metadata seed user "
    "prediction prompt_cache_key prompt_cache_options prompt_cache_retention safety_identifier "
    "logprobs parallel_tool_calls service_tier stop store stream_options temperature tools",
    "responses": "include input instructions max_output_tokens max_tool_calls metadata model store "
    "parallel_tool_calls prompt_cache_key prompt_cache_options prompt_cache_retention user "
    "safety_identifier service_tier stream_options temperature top_logprobs",
    "messages": "max_tokens messages model cache_control diagnostics inference_geo metadata "
    "service_tier speed stop_sequences system thinking user_profile_id workspace_id",
}


def script(context):
    if "cold" in context:
        return 'Done.\n</think>\n\n{"name": "Ada"}'
    return f"{REASONING}\n</think>\n\nLooking.\n{CALL % '</tool_call>'}{CALL % 'Oslo'}"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    model = write_family(folder / "model", "qwen3-thinking")
    with scripted(model, script, record=folder / "kept") as server:
        yield server, folder / "kept"


def ask(rollout, stream, **query):
    with openai.OpenAI(base_url=rollout.base_url, api_key=rollout.api_key) as client:
        reply = client.chat.completions.create(model="m", tools=[WEATHER], stream=stream, **query)
        if not stream:
            return reply.choices[0].message
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in reply:
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0].message


def cities(message):
    return [json.loads(call.function.arguments)["city"] for call in message.tool_calls]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("echoes", [False, True])
def test_reasoning_is_kept_apart_calls_nothing_and_is_trained(served, stream, echoes):
    rollout, messages = open_episode(served[0]), [user("Hi")]
    first = ask(rollout, stream, messages=messages, stop="END")
    assert (first.reasoning_content, first.content) == (REASONING, "Looking.")
    assert cities(first) == ["</tool_call>", "Oslo"]
    messages.append(first.model_dump(exclude=set() if echoes else {"reasoning_content"}))
    messages += [
        {"role": "tool", "tool_call_id": c.id, "content": "cold"} for c in first.tool_calls
    ]
    last = ask(rollout, stream, messages=messages)
    assert (last.content, last.tool_calls) == ('{"name": "Ada"}', None)
    rollout.update_reward(1)
    (row,) = recorded(served[1], rollout)["rows"]
    assert row["messages"][1]["content"] == f"<think>\n{REASONING}\n</think>\n\nLooking."


def test_parallel_calls_can_be_switched_off(served):
    reply = ask(open_episode(served[0]), False, messages=[user("Hi")], parallel_tool_calls=False)
    assert cities(reply) == ["</tool_call>"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        ({}, "text tool_use tool_use"),
        ({"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, "text tool_use"),
        ({"thinking": {"type": "adaptive"}}, "thinking text tool_use tool_use"),
        ({"thinking": {"type": "enabled", "budget_tokens": 7}}, "thinking"),
    ],
)
def test_anthropics_blocks_follow_the_request(served, stream, fields, kinds):
    query = {"model": "m", "max_tokens": 999, "messages": [user("Hi")]} | fields
    query["tools"] = [{"name": "weather", "input_schema": {}}]
    with anthropic.Anthropic(base_url=served[0].url, api_key="none") as client:
        if stream:
            with client.messages.stream(**query) as events:
                blocks = events.get_final_message().content
        else:
            blocks = client.messages.create(**query).content
    assert [block.type for block in blocks] == kinds.split()
    if "thinking" in fields:
        assert blocks[0].thinking == REASONING[: fields["thinking"].get("budget_tokens")]


@pytest.mark.parametrize("route", REFUSED)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(served, route):
    url, body = f"{served[0].url}/v1/{route}", {"messages": [user("Hi")], "max_tokens": 1}
    if route == "responses":
        body = {"input": "Hi", "max_output_tokens": 1}
    for field, value in REFUSED[route].items():
        response = post(url, body | {field: value})
        assert (response.status_code, field in response.text) == (400, True), field
    neutral = {"top_p": 1.0, "metadata": {"user_id": "u"}, "presence_penalty": 0, "top_k": None}
    assert post(url, body | neutral).status_code == 200


def test_every_field_of_the_sdks_has_been_considered():
    types = {
        "chat/completions": openai.types.chat.completion_create_params.CompletionCreateParamsBase,
        "responses": openai.types.responses.response_create_params.ResponseCreateParamsBase,
        "messages": anthropic.types.message_create_params.MessageCreateParamsBase,
    }
    for route, fields in types.items():
        assert fields.__annotations__.keys() <= {*REFUSED[route], *ACCEPTED[route].split()}
