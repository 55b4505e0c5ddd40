"""The Responses API, through OpenAI's own client."""

import json

import openai
import pytest

from support.serving import WEATHER, open_episode, post, recorded, scripted, user
from support.templates import write_family

TOOLS = [{"type": "function", "strict": False} | WEATHER["function"]]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "%s"}}</tool_call>'


def script(context):
    if "cold" in context:
        assert context.index("warm") < context.index("cold")
        return "Fine.\n</think>\n\nBring a coat."
    if "Nothing" in context:
        return "</think>"
    return f"Which?\n</think>\n\nLooking.\n{CALL % 'Rome'}{CALL % 'Oslo'}"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    model = write_family(folder / "model", "qwen3-thinking")
    with scripted(model, script, record=folder / "kept") as server:
        yield server, folder / "kept"


def ask(rollout, stream=False, **query):
    """A stream's events are checked against the SDK's types, and against its whole response."""
    options = {"api_key": rollout.api_key, "_strict_response_validation": True}
    with openai.OpenAI(base_url=rollout.base_url, **options) as client:
        if not stream:
            return client.responses.create(model="m", tools=TOOLS, **query)
        events = list(client.responses.create(model="m", tools=TOOLS, stream=True, **query))
    whole = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [x.item for x in events if x.type == "response.output_item.done"] == whole.output
    pieces = [x.delta for x in events if x.type == "response.output_text.delta"]
    assert "".join(pieces) == whole.output_text
    return whole


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("by_id", [False, True])
def test_a_loop_with_reasoning_and_calls_is_one_row(served, stream, by_id):
    rollout = open_episode(served[0])
    first = ask(rollout, stream, input="Outside?", instructions="Be brief.")
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text) == ("Which?", "Looking.")
    assert [json.loads(call.arguments)["city"] for call in calls] == ["Rome", "Oslo"]

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls[::-1], ["cold", "warm"], strict=True)
    ]
    earlier = [user("Outside?"), *(item.model_dump(exclude_none=True) for item in first.output)]
    query = (
        {"input": results, "previous_response_id": first.id}
        if by_id
        else {"input": earlier + results}
    )
    second = ask(rollout, stream, instructions="Be brief.", **query)
    assert (second.status, second.output_text) == ("completed", "Bring a coat.")
    assert second.usage.input_tokens > first.usage.total_tokens

    rollout.update_reward(1.0)
    (row,) = recorded(served[1], rollout)["rows"]
    assert [m["role"] for m in row["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
        "tool",
        "assistant",
    ]
    assert set(row["turn"]) == {-1, 0, 1}


def test_instructions_are_not_inherited(served):
    rollout = open_episode(served[0])
    first = ask(rollout, input="Nothing", instructions="Be brief.")
    assert [item.type for item in first.output] == ["message"]
    ask(rollout, input="Again", previous_response_id=first.id)
    rollout.update_reward(1.0)
    _, second = recorded(served[1], rollout)["rows"]
    assert [m["role"] for m in second["messages"]] == ["user", "assistant"] * 2


def test_a_reply_is_known_only_to_its_own_episode_and_only_if_it_was_stored(served):
    own, other = open_episode(served[0]), open_episode(served[0])
    stored, unstored = ask(own, input="Hi"), ask(own, input="Hi", store=False)
    for rollout, reply in [(other, stored), (own, unstored)]:
        with pytest.raises(openai.BadRequestError, match="no such response"):
            ask(rollout, input="More", previous_response_id=reply.id)
    outside = post(
        f"{served[0].url}/v1/responses", {"input": "a", "previous_response_id": stored.id}
    )
    assert outside.status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_cut_short_is_incomplete(served, stream):
    reply = ask(open_episode(served[0]), stream, input="Hi", max_output_tokens=3)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert reply.usage.output_tokens == 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "input: expected text or a list"),
        ([], "there are none"),
        ([{"type": "item_reference", "id": "a"}], "input[0].type"),
        ([user([{"type": "input_image", "image_url": "a"}])], "only text can be read"),
        ([{"type": "function_call", "name": "f", "arguments": "{"}, user("a")], "arguments"),
    ],
)
def test_input_that_cannot_be_read_is_named(served, given, message):
    response = post(f"{served[0].url}/v1/responses", {"input": given})
    assert (response.status_code, message in response.text) == (400, True), response.text
