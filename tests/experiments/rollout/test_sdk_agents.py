"""Agents on OpenAI's Agents SDK and on smolagents, with the real libraries."""

import json

import numpy as np
import pytest

from support import sdk_agents
from support.runs import player_and_weights
from support.serving import scripted_runner, trained_text
from support.templates import write_family
from turnax.experiments import load_config, train
from turnax.experiments.inference import engine
from turnax.experiments.models.model import read_model
from turnax.experiments.rollout.request import RolloutRequest

CALL = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
LOOK_UP, ANSWER = CALL % ("stock", '{"item": "nuts"}'), CALL % ("final_answer", '{"answer": "4"}')


def config_of(folder, agent, *overrides):
    model = write_family(folder / "model", "qwen2.5")
    settings = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(settings | {"max_position_embeddings": 8000}))
    (folder / "tasks.jsonl").write_text("\n".join(map(str, range(20))))
    harness = {"function": f"{sdk_agents.__file__}:{agent}", "tasks": str(folder / "tasks.jsonl")}
    source = {"harness": harness, "policy": str(model), "algo": "grpo", "devices": 1}
    tokens = 6400 if "smol" in agent else 1000  # its prompt is long, and a token here is a byte
    return load_config(source, [f"rollout.max_tokens={tokens}", *overrides])


@pytest.mark.parametrize(
    ("agent", "rows"),
    [("on_the_agents_sdk", 1), ("streamed_on_the_agents_sdk", 1), ("on_smolagents", 2)],
)
def test_an_agent_gets_its_tool_called_and_its_answer(tmp_path, monkeypatch, agent, rows):
    def script(context):
        begun = context.rpartition("assistant\n")[2]
        if "nuts" not in context:
            return LOOK_UP.removeprefix(begun)
        return ANSWER.removeprefix(begun) if begun else "4"

    config = config_of(tmp_path, agent)
    tokenizer = read_model(tmp_path / "model").chat.tokenizer
    monkeypatch.setattr(engine, "ModelRunner", scripted_runner(tokenizer, script))
    player, variables = player_and_weights(config)
    with player:
        request = RolloutRequest("train", np.arange(1), 1, 1, (0,))
        (episode,) = player.rollouts.episodes(variables, request)
    assert (episode.success, len(episode.rows)) == (True, rows)  # smolagents rewrites its history
    first = trained_text(vars(episode.rows[0]), tokenizer)[0]
    assert first.startswith("stock" if "smol" in agent else "<tool_call>")


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["on_the_agents_sdk", "on_smolagents"])
def test_an_agent_trains_for_two_steps(tmp_path, agent):
    sizes = "steps=2", "rl.tasks=1", "rl.group_size=4", "eval.tasks=1", "rollout.turn_tokens=8"
    config = config_of(tmp_path, agent, *sizes, "algo=score_centering", "curriculum=off")
    _, *steps = train(config, tmp_path / "run", progress=False)
    assert len(steps) == 2
    for step in steps:
        assert step["train/grad_norm"] > 0
        assert step["analysis/logp_gap/mean"] < 1e-4
