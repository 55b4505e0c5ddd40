"""`n` and `logprobs`, with a real model."""

import jax
import numpy as np
import openai
import pytest

from support.models import plain_logits
from support.serving import (
    complete,
    open_episode,
    post,
    recorded,
)
from turnax.experiments import serve
from turnax.experiments.config.schema import PolicyConfig
from turnax.experiments.inference.engine import Engine
from turnax.experiments.runs.policies import load_pretrained


@pytest.fixture(scope="module")
def real(llama_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    limits = ["rollout.max_tokens=64", "rollout.max_turns=4", "rollout.parallel=2", "devices=1"]
    with serve(llama_folder, limits, record=folder) as server:
        yield server, folder


def test_choices_differ_stream_alike_and_are_each_a_turn(real):
    query = {"n": 3, "seed": 1, "max_tokens": 6}
    rollout = open_episode(real[0])
    whole = complete(rollout, **query)
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 3
    assert [
        x.message.content for x in complete(open_episode(real[0]), True, **query).choices
    ] == texts

    with pytest.raises(openai.PermissionDeniedError, match="its 4 turns"):
        complete(rollout, n=2, max_tokens=1)
    rollout.update_reward(1.0)
    rows = recorded(real[1], rollout)["rows"]
    assert [max(row["turn"]) for row in rows] == [0, 1, 2]
    assert whole.usage.completion_tokens == sum(np.sum(np.array(row["turn"]) >= 0) for row in rows)


@pytest.mark.parametrize("stream", [False, True])
def test_log_probs_are_the_models_at_the_requests_temperature(real, llama_folder, stream):
    rollout = open_episode(real[0])
    query = {"logprobs": True, "top_logprobs": 3, "temperature": 0.5, "max_tokens": 5, "seed": 0}
    entries = complete(rollout, stream, **query).choices[0].logprobs.content
    rollout.update_reward(1.0)
    (row,) = recorded(real[1], rollout)["rows"]

    model, variables = load_pretrained(PolicyConfig(name=str(llama_folder)))
    tokens = np.array(row["tokens"])
    logp = np.asarray(jax.nn.log_softmax(plain_logits(model.arch, variables, tokens) / 0.5))[-6:-1]
    np.testing.assert_allclose([x.logprob for x in entries], logp[range(5), tokens[-5:]], atol=1e-4)
    top = [[rival.logprob for rival in entry.top_logprobs] for entry in entries]
    np.testing.assert_allclose(top, -np.sort(-logp)[:, :3], atol=1e-4)
    assert [x.token for x in entries] == [model.chat.pieces.decode([i]) for i in tokens[-5:]]


def test_a_model_that_fails_answers_with_an_error(llama_folder, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(Engine, "step", fail)
    with serve(llama_folder, ["rollout.max_tokens=64", "devices=1"]) as server:
        for _ in range(2):
            assert post(f"{server.url}/v1/responses", {"input": "Hi"}).status_code == 503
        with pytest.raises(MemoryError):
            server.wait()
