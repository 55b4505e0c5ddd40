"""A `tool_choice` that requires a call, in the syntax of each family."""

import anthropic
import pytest

from support.serving import (
    WEATHER,
    complete,
    open_episode,
    post,
    recorded,
    scripted,
    trained_text,
    user,
)
from support.templates import write_family
from turnax.envs import parse_turn
from turnax.experiments.models.model import read_model
from turnax.experiments.models.template import tool_call

DAYS = {"type": "object", "properties": {"days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "alarm", "parameters": DAYS}}, WEATHER]


@pytest.fixture(scope="module", params=["smollm2", "qwen2.5", "llama3", "qwen3.5", "granite3"])
def reluctant(request, tmp_path_factory):
    """A policy that calls a tool only if the call has been begun for it."""
    folder = tmp_path_factory.mktemp("reluctant")
    chat = read_model(write_family(folder / "model", request.param)).chat

    def script(context):
        begun = context.rpartition("assistant\n")[2].removeprefix("<think>\n")
        if not begun:
            return "No."
        call = tool_call("weather", {}) if "weather" in begun else tool_call("alarm", {"days": 2})
        whole = chat.decode_part(
            chat.turn({"role": "assistant", "content": "", "tool_calls": [call]}, TOOLS)
        )
        assert whole.startswith(begun)
        return whole.removeprefix(begun)

    with scripted(folder / "model", script, record=folder / "kept") as server:
        yield server, folder / "kept", chat


@pytest.mark.parametrize("stream", [False, True])
def test_a_required_call_is_begun_for_the_policy_and_that_start_is_not_trained(reluctant, stream):
    server, folder, chat = reluctant
    assert not complete(open_episode(server), tools=TOOLS).choices[0].message.tool_calls

    rollout = open_episode(server)
    first = complete(rollout, stream, tools=TOOLS, tool_choice="required").choices[0].message
    (call,) = first.tool_calls
    assert (call.function.name, call.function.arguments) == ("alarm", '{"days": 2}')
    assert not first.content
    history = [user("Hi"), first, {"role": "tool", "tool_call_id": call.id, "content": "set"}]
    named = {"type": "function", "function": {"name": "weather"}}
    second = complete(rollout, stream, messages=history, tools=TOOLS, tool_choice=named)
    assert second.choices[0].message.tool_calls[0].function.name == "weather"

    rollout.update_reward(1.0)
    (row,) = recorded(folder, rollout)["rows"]
    chosen, given = trained_text(row, chat.tokenizer)
    assert chosen.startswith("alarm")
    assert "weather" not in given
    last_turn = chat.decode_part(row["tokens"]).rpartition("assistant\n")[2]
    assert parse_turn(last_turn, ["weather"]).calls


def test_the_other_apis_force_a_call_too(reluctant):
    rollout = open_episode(reluctant[0])
    tools = [{"type": "function"} | tool["function"] for tool in TOOLS]
    query = {"input": "Hi", "tools": tools, "tool_choice": {"type": "function", "name": "weather"}}
    assert post(f"{rollout.base_url}/responses", query).json()["output"][-1]["name"] == "weather"
    plain = [tool["function"] for tool in TOOLS]
    with anthropic.Anthropic(base_url=rollout.base_url, api_key=rollout.api_key) as client:
        query = {"model": "m", "max_tokens": 99, "messages": [user("Hi")], "tools": plain}
        assert (
            client.messages.create(**query, tool_choice={"type": "any"}).content[0].name == "alarm"
        )
        with pytest.raises(anthropic.BadRequestError, match="not among the request's tools"):
            client.messages.create(**query, tool_choice={"type": "tool", "name": "other"})
