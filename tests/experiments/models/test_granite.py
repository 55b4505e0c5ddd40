"""The two real Granite models. These need the `parity` extra, and download 3.4 GB."""

import gc

import numpy as np
import pytest

from support.parity import gap_to_transformers, needs
from support.runs import toy_config
from turnax.envs import parse_turn
from turnax.experiments import export, train
from turnax.experiments.config.schema import PolicyConfig
from turnax.experiments.core.devices import choose_devices
from turnax.experiments.inference.completion import complete
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.runs.policies import load_pretrained, trained_policy

pytestmark = needs("torch")

GRANITE4, GRANITE_MOE = "ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Gives a city's weather now.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.mark.slow
def test_granite_4_has_transformers_prompt_and_logits_and_calls_a_tool_in_its_own_syntax():
    from transformers import AutoTokenizer

    model, variables = load_pretrained(PolicyConfig(name=GRANITE4))
    prompt = np.array(model.chat.opening(QUESTION, TOOLS))
    tokenizer = AutoTokenizer.from_pretrained(GRANITE4)
    expected = tokenizer.apply_chat_template(QUESTION, TOOLS, add_generation_prompt=True)
    assert prompt.tolist() == expected["input_ids"]
    assert gap_to_transformers(GRANITE4, model, variables, prompt) < 1e-3

    (text,) = complete(model, variables, [prompt], 32, None, choose_devices(1))
    assert text.startswith("<tool_call>")
    assert parse_turn(text, ["weather"]).calls[0].arguments == {"city": "Oslo"}


def lora_step_and_export(name, folder):
    """Returns the gaps in logits: before the step, to the export after it, and to the original."""
    model, variables = load_pretrained(PolicyConfig(name=name))
    tokens = np.array(model.chat.opening(QUESTION, []))
    before = gap_to_transformers(name, model, variables, tokens)

    keys = f"policy={name}", "policy.lora_rank=4", "rl.learning_rate=1e-3", "rl.entropy_coef=0.01"
    keys += "steps=1", "rl.tasks=1", "rl.group_size=2", "eval.tasks=1", "monitor.tasks=0"
    config = toy_config("Ascii", *keys, "devices=1", "precision=float32", "rollout.max_tokens=160")
    assert train(config, folder / "run", progress=False)[-1]["analysis/logp_gap/mean"] < 1e-3
    export(folder / "run", folder / "model")
    trained = trained_policy(RunFolder(folder / "run"))
    gc.collect()
    return before, *(gap_to_transformers(x, *trained, tokens) for x in (folder / "model", name))


@pytest.mark.large
@pytest.mark.parametrize("name", [GRANITE4, GRANITE_MOE])
def test_a_lora_step_exports_to_transformers(tmp_path, name):
    before, exported, moved = lora_step_and_export(name, tmp_path)
    print(before, exported, moved)
    assert max(before, exported) < 1e-3 < 0.01 < moved
