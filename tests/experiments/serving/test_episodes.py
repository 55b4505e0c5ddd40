"""What is recorded of an episode, and who may reach it."""

import json
import logging
import os
import signal
import subprocess
import threading
import time

import httpx2
import openai
import pytest

from support.runs import TURNAX
from support.serving import open_episode, post, recorded, scripted, trained_text, user
from turnax.experiments import UserError, serve
from turnax.experiments.models.model import read_model

KEY = "the-servers-own-key"


@pytest.fixture(scope="module")
def served(llama_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")

    def script(context):
        return f"hello {context.count('<start>user')} "

    with scripted(llama_folder, script, "rollout.max_turns=4", record=folder) as server:
        yield server, folder, read_model(llama_folder).chat.tokenizer


def ask(rollout, messages, **options):
    response = post(f"{rollout.base_url}/chat/completions", {"messages": messages} | options)
    return response.json()["choices"][0]["message"]


def rows_of(served, rollout):
    rollout.update_reward(1)
    return [trained_text(row, served[2]) for row in recorded(served[1], rollout)["rows"]]


@pytest.mark.parametrize(
    ("rewrite", "expected"),
    [
        (lambda m: m, [["hello 1 ", "hello 2 ", "hello 3 "]]),
        (lambda m: m[:3], [["hello 1 ", "hello 2 "], ["hello 3 "]]),
        (lambda m: m[2:], [["hello 1 ", "hello 2 "], ["hello 2 "]]),
        (lambda m: [user("A"), *m[1:]], [["hello 1 ", "hello 2 "], ["hello 3 "]]),
        (
            lambda m: [*m[:3], m[3] | {"content": "hello 2"}],
            [["hello 1 ", "hello 2 "], ["hello 3 "]],
        ),
    ],
    ids=["extended", "reply dropped", "start dropped", "prompt rewritten", "reply stripped"],
)
def test_a_rewritten_history_starts_a_new_row(served, rewrite, expected):
    rollout, messages = open_episode(served[0]), []
    for text in "ab":
        messages.append(user(text))
        messages.append(ask(rollout, messages))
    messages = [*rewrite(messages), user("c")]
    ask(rollout, messages)
    assert rows_of(served, rollout) == expected
    last = served[2].decode(recorded(served[1], rollout)["rows"][-1]["tokens"], False)
    shown = "".join(f"<start>{m['role']}\n{m['content']}<stop>\n" for m in messages)
    assert last == f"{shown}<start>assistant\n{expected[-1][-1]}<stop>"


def test_text_that_a_stop_sequence_hid_is_not_in_the_next_context(served):
    rollout = open_episode(served[0])
    ask(rollout, [user("a"), ask(rollout, [user("a")], stop="llo"), user("b")])
    assert rows_of(served, rollout) == [["hello"], ["hello 2 "]]


def test_a_retry_is_recorded_once_and_an_sdks_second_call_twice(served):
    rollout = open_episode(served[0])
    first = ask(rollout, [user("a")])
    assert ask(rollout, [user("a")]) == first
    ask(rollout, [user("a"), first, user("b")])
    ask(rollout, [user("a")])  # late, and after the episode has gone on from it
    assert rows_of(served, rollout) == [["hello 1 ", "hello 2 "]]

    class LosesOne(httpx2.HTTPTransport):
        sent = 0

        def handle_request(self, request):
            response, self.sent = super().handle_request(request), self.sent + 1
            return (
                httpx2.Response(500, headers={"retry-after-ms": "1"})
                if self.sent == 1
                else response
            )

    rollout, transport = open_episode(served[0]), LosesOne()
    options = {"base_url": rollout.base_url, "api_key": rollout.api_key}
    with openai.OpenAI(**options, http_client=httpx2.Client(transport=transport)) as client:
        for _ in range(2):
            client.chat.completions.create(model="", messages=[user("a")])
    assert (transport.sent, rows_of(served, rollout)) == (3, [["hello 1 "], ["hello 1 "]])


def test_a_plain_client_that_keeps_asking_gets_new_turns_and_then_the_limit(served):
    rollout, body = open_episode(served[0]), {"messages": [user("a")]}
    statuses = [post(f"{rollout.base_url}/messages", body).status_code for _ in range(13)]
    assert statuses == [200] * 12 + [403]
    rollout = open_episode(served[0])
    for name in "aaaab":
        post(f"{rollout.base_url}/messages", body, **{"idempotency-key": name})
    assert len(rows_of(served, rollout)) == 2


def test_a_turn_that_its_client_gave_up_on_is_not_recorded(llama_folder, tmp_path):
    left = threading.Event()
    with scripted(llama_folder, lambda _: str(left.wait(30)), record=tmp_path) as server:
        rollout = open_episode(server)
        body = {"messages": [user("lost")]}
        with pytest.raises(httpx2.ReadTimeout):
            httpx2.post(f"{rollout.base_url}/chat/completions", json=body, timeout=0.2)
        open_episode(server)  # so the server has seen it go
        left.set()
        ask(rollout, [user("kept")])
        rollout.update_reward([1])
    assert [row["messages"][0]["content"] for row in recorded(tmp_path, rollout)["rows"]] == [
        "kept"
    ]


def test_the_turn_limit(served):
    rollout, url = open_episode(served[0]), f"{served[0].url}/v1/chat/completions"
    answers = [post(url, {"messages": [user(x)]}, rollout.api_key) for x in "abcde"]
    assert [answer.status_code for answer in answers] == [200] * 4 + [403]
    rollout.update_reward(2)
    episode = recorded(served[1], rollout)
    assert (episode["end"], episode["rewards"]) == ("turn_limit", [0, 0, 0, 2])


@pytest.mark.parametrize(
    "report",
    [
        {},
        {"reward": "1"},
        {"reward": float("nan")},
        {"reward": 10**400},
        {"reward": [1, 2]},
        {"reward": 1, "succes": True},
        {"reward": 1, "success": "yes"},
        {"reward": 1, "metrics": {"a": [1]}},
    ],
    ids=lambda report: str(report)[:40],
)
def test_a_bad_report_is_refused_and_loses_nothing(served, report):
    rollout = open_episode(served[0])
    ask(rollout, [user("a")])
    assert post(rollout.reward_url, report).status_code == 400
    assert rows_of(served, rollout) == [["hello 1 "]]


def test_an_episode_is_scored_once_and_only_by_itself(served):
    (server, folder, _), mine, other = served, open_episode(served[0]), open_episode(served[0])
    body = {"messages": [user("a")]}
    assert post(f"{other.base_url}/messages", body, mine.api_key).status_code == 403
    for known_to_its_client in (other.base_url.split("/")[-2], other.api_key):
        url = f"{server.url}/rewards/{known_to_its_client}"
        assert post(url, {"reward": 9}, other.api_key).status_code == 404
    assert post(f"{server.url}/episodes", {}, mine.api_key).status_code == 403
    for _ in range(2):
        other.update_reward(1)
    with pytest.raises(ValueError, match="already has another reward"):
        other.update_reward(9)
    assert post(f"{other.base_url}/messages", {"messages": [user("a")]}).status_code == 404
    assert recorded(folder, other)["rewards"] == [1]


@pytest.mark.parametrize("header", [{"origin": "null"}, {"host": "pages.invalid"}])
def test_a_server_without_a_key_refuses_a_browser(served, header):
    assert post(f"{served[0].url}/episodes", {}, **header).status_code == 403


def test_an_address_other_than_loopback_needs_a_key(llama_folder, monkeypatch):
    monkeypatch.setattr("socket.create_server", None)  # it must refuse before it listens
    with pytest.raises(UserError, match=r"needs a key: set \$TURNAX_KEY"):
        serve(llama_folder, host="0.0.0.0").__enter__()


def test_keys_are_checked_and_reach_no_log_or_recording(
    llama_folder, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("TURNAX_KEY", KEY)
    caplog.set_level(logging.DEBUG)
    with scripted(llama_folder, lambda context: context[-99:], record=tmp_path) as server:
        body, url = {"messages": [user("a")]}, f"{server.url}/v1/messages"
        assert httpx2.get(f"{server.url}/health").status_code == 200
        assert [post(url, body, key).status_code for key in (None, "wrong", KEY)] == [401, 401, 200]
        assert post(url, body, **{"x-api-key": KEY}).status_code == 200
        rollout, other = (open_episode(server, f"a task with {KEY}", KEY) for _ in range(2))
        body, url = {"messages": [user(f"{KEY} {rollout.api_key}")]}, f"{rollout.base_url}/messages"
        keys = None, other.api_key, rollout.api_key
        assert [post(url, body, key).status_code for key in keys] == [401, 401, 200]
        rollout.update_reward(1, {KEY: 1})
    (row,) = recorded(tmp_path, rollout)["rows"]
    kept = read_model(llama_folder).chat.tokenizer.decode(row["tokens"]) + caplog.text
    kept += "".join(path.read_text() for path in tmp_path.rglob("*.json")) + repr(rollout).replace(
        KEY, ""
    )
    assert row["messages"][0]["content"] == "[key] [key]"
    assert KEY not in kept
    assert rollout.api_key not in kept


def test_episodes_without_a_reward_are_kept_as_lost(llama_folder, tmp_path):
    with scripted(llama_folder, lambda _: "a", record=tmp_path, timeout=0.2) as server:
        rollout = open_episode(server)
        while not any(tmp_path.rglob("*.json")):
            time.sleep(0.05)
    assert recorded(tmp_path, rollout)["error"] == "no reward came within 0.2 seconds"
    with scripted(llama_folder, lambda _: "a", record=tmp_path) as server:
        ask(rollout := open_episode(server), [user("a")])
    episode = recorded(tmp_path, rollout)
    assert (episode["end"], episode["rewards"], len(episode["rows"])) == ("env_error", None, 1)


@pytest.mark.slow
def test_a_finished_episode_survives_kill_9(llama_folder, tmp_path):
    command = [
        *TURNAX,
        "serve",
        llama_folder,
        "rollout.parallel=2",
        "--port=0",
        f"--record={tmp_path}",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[2].removesuffix("/v1,")
            rollout = open_episode(type("Server", (), {"url": url}))
            seeded = [ask(rollout, [user("a")], max_tokens=8, seed=seed) for seed in (1, 2)]
            rollout.update_reward(1, success=True)
        finally:
            os.kill(process.pid, signal.SIGKILL)
    (path,) = (path for path in tmp_path.rglob("*") if path.is_file())
    rows = json.loads(path.read_text())["rows"]
    assert [row["messages"][-1] for row in rows] == seeded
    assert seeded[0] != seeded[1]


def test_a_placeholder_that_is_sent_as_the_key_stays_in_the_prompt(served):
    (server, folder), placeholder = served[:2], "put-your-key-here"
    rollout, real = open_episode(server), "sk-0123456789abcdef"
    for key in (placeholder, real):
        post(f"{rollout.base_url}/messages", {"messages": [user(f"use {key}")]}, key)
    rollout.update_reward(1)
    prompts = [row["messages"][0]["content"] for row in recorded(folder, rollout)["rows"]]
    assert prompts == [f"use {placeholder}", "use [key]"]
