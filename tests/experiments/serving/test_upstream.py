"""Pass-through, to a second server on loopback, and the files that come of it."""

import json
import socket

import anthropic
import openai
import pytest

from support.endpoint import says, serving
from support.models import write_model
from support.serving import WEATHER, open_episode, post, scripted, user
from turnax.envs.kit.recordings import read_recording
from turnax.experiments import UserError, check_data, convert_data, serve

KEY = "the-upstreams-own-key"
CALL = 'Wait.\n{"name": "weather", "arguments": {"city": "Oslo"}}'


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("upstream"))
    with scripted(model, lambda context: "Cold\u2028." if "degrees" in context else CALL) as server:
        yield server.url


def openai_loop(url, stream):
    messages = [user("Outside?")]
    with openai.OpenAI(base_url=url, api_key="none") as client:
        for _ in range(2):
            query = {"model": "teacher", "messages": messages, "tools": [WEATHER]}
            if stream:
                state = openai.lib.streaming.chat.ChatCompletionStreamState()
                for chunk in client.chat.completions.create(stream=True, **query):
                    state.handle_chunk(chunk)
            done = (
                state.current_completion_snapshot
                if stream
                else client.chat.completions.create(**query)
            )
            messages.append(reply := done.choices[0].message)
            for call in reply.tool_calls or ():
                messages.append(
                    {"role": "tool", "tool_call_id": call.id, "content": '{"degrees": 2}'}
                )
    return reply.content


def responses_loop(url, stream):
    query = {"model": "teacher", "tools": [{"type": "function"} | WEATHER["function"]]}
    new = {"input": "Outside?"}
    with openai.OpenAI(base_url=url, api_key="none") as client:
        for _ in range(2):
            if stream:
                with client.responses.stream(**query, **new) as events:
                    reply = events.get_final_response()
            else:
                reply = client.responses.create(**query, **new)
            result = {"type": "function_call_output", "output": '{"degrees": 2}'}
            results = [result | {"call_id": call.call_id} for call in reply.output[1:]]
            new = {"input": results, "previous_response_id": reply.id}
    return reply.output_text


def anthropic_loop(url, stream):
    messages, tools = [user("Outside?")], [{"name": "weather", "input_schema": {}}]
    with anthropic.Anthropic(base_url=url, api_key="none") as client:
        for _ in range(2):
            query = {"model": "teacher", "messages": messages, "tools": tools, "max_tokens": 99}
            if stream:
                with client.messages.stream(**query) as events:
                    reply = events.get_final_message()
            else:
                reply = client.messages.create(**query)
            result = {"type": "tool_result", "content": '{"degrees": 2}'}
            results = [result | {"tool_use_id": use.id} for use in reply.content[1:]]
            messages += [{"role": "assistant", "content": reply.content}, user(results)]
    return reply.content[0].text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("loop", [openai_loop, responses_loop, anthropic_loop])
def test_plain_traffic_becomes_conversations_and_tool_calls(upstream, tmp_path, loop, stream):
    with serve(upstream=upstream, record=tmp_path / "kept") as server:
        assert loop(f"{server.url}/v1", stream) == "Cold\u2028."
        convert_data(tmp_path / "kept", tmp_path / "sft.jsonl")  # it is on disk already
    summary = check_data(tmp_path / "sft.jsonl")
    assert [summary[key] for key in ("trajectories", "trained_turns", "tool_calls")] == [1, 2, 1]
    assert "+ Cold\u2028." in summary["example"]
    convert_data(tmp_path / "kept", tmp_path / "calls.jsonl", calls=True)
    (call,) = read_recording(tmp_path / "calls.jsonl")
    assert (call.tool, call.arguments, call.result) == ("weather", {"city": "Oslo"}, {"degrees": 2})


def test_scored_episodes_become_pairs_and_keys_stay_out(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNAX_UPSTREAM_KEY", KEY)
    replies = iter(["fair", f"good {KEY}", "bad", "alone"])
    with (
        serving(lambda _: says(next(replies))) as (name, requests),
        serve(upstream=name.partition("@")[2], record=tmp_path / "kept") as server,
    ):
        for question, reward in zip("aaab", [1, 2, 0, 5], strict=True):
            rollout, body = open_episode(server), {"model": "big", "messages": [user(question)]}
            post(f"{rollout.base_url}/chat/completions", body, rollout.api_key)
            rollout.update_reward(reward)
    assert {request["authorization"] for request in requests} == {f"Bearer {KEY}"}
    assert convert_data(tmp_path / "kept", tmp_path / "pairs.jsonl", pairs=True) == 1
    pair = json.loads((tmp_path / "pairs.jsonl").read_text())
    assert pair == {
        "prompt": [user("a")],
        "chosen": [says("good [key]")],
        "rejected": [says("bad")],
    }
    assert check_data(tmp_path / "pairs.jsonl")["pairs"] == 1
    assert len(list((tmp_path / "kept" / "big").iterdir())) == 4


def test_refusals_and_images_pass_unrecorded_and_a_retry_is_recorded_once(tmp_path, caplog):
    replies = iter([(429, f"slow down, {KEY}"), says("first"), says("second"), says("a cat")])
    with (
        serving(lambda _: next(replies)) as (name, requests),
        serve(upstream=name.partition("@")[2], record=tmp_path / "kept") as server,
    ):
        url, body = f"{server.url}/v1/chat/completions", {"messages": [user("a")]}
        refusal, *_ = (post(url, body, KEY) for _ in range(3))
        image = {"messages": [user([{"type": "image_url"}])]}
        assert post(url, image, open_episode(server).api_key).status_code == 200
    assert (refusal.status_code, refusal.json()["error"]["message"]) == (429, "slow down, [key]")
    assert [request["authorization"] for request in requests] == [f"Bearer {KEY}"] * 3 + [None]
    assert convert_data(tmp_path / "kept", tmp_path / "sft.jsonl") == 1
    assert json.loads((tmp_path / "sft.jsonl").read_text())["messages"][1:] == [says("second")]
    assert "passed on and not recorded" in caplog.text


def test_an_upstream_that_is_down_gives_502(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with serve(
            upstream=f"http://127.0.0.1:{closed.getsockname()[1]}", record=tmp_path
        ) as server:
            assert post(f"{server.url}/v1/messages", {"messages": [user("a")]}).status_code == 502


def test_a_folder_that_is_not_recordings_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no recorded episode"):
        convert_data(tmp_path, tmp_path / "out")
    (tmp_path / "a.json").write_text('{"format_version": 1, "rows": []}')
    with pytest.raises(UserError, match=r"a\.json is not a recorded episode"):
        convert_data(tmp_path, tmp_path / "out")
    (tmp_path / "a.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="Upgrade turnax"):
        convert_data(tmp_path, tmp_path / "out")


@pytest.mark.parametrize(
    ("key", "is_passed"),
    [("the-key-in-the-variable", False), ("sk-ant-api03-abc", False), ("a-local-key", True)],
)
def test_a_providers_key_is_not_passed_on_to_another_upstream(
    tmp_path, monkeypatch, key, is_passed
):
    monkeypatch.setenv("OPENAI_API_KEY", "the-key-in-the-variable")
    with (
        serving(lambda _: says("hello")) as (name, requests),
        serve(upstream=name.partition("@")[2], record=tmp_path) as server,
    ):
        post(f"{server.url}/v1/chat/completions", {"model": "big", "messages": [user("a")]}, key)
    assert requests[0]["authorization"] == (f"Bearer {key}" if is_passed else None)
