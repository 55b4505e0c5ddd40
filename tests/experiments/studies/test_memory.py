"""`turnax memory`, and runs that do not fit."""

import json
import subprocess

import jax
import pytest

from support.runs import TURNAX, toy_config
from turnax.experiments import UserError, load_config, plan_memory, train
from turnax.experiments.models import memory
from turnax.experiments.studies.memory import _lengths
from turnax.experiments.training.learner import HostLearner

QWEN_7B = {"model_type": "qwen2", "vocab_size": 152_064, "torch_dtype": "bfloat16"}
QWEN_7B |= {"hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4}
GB = 7.616  # for each byte of a weight


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_7B))
    run = {"env": "game", "policy": str(tmp_path), "algo": "grpo", "rl": {"kl_coef": 0.1}}
    (tmp_path / "run.yaml").write_text(
        json.dumps(run | {"rollout": {"max_tokens": 4096, "parallel": 8}})
    )
    return tmp_path / "run.yaml"


@pytest.mark.slow
def test_all_the_weights_of_a_7b_model_on_more_devices_than_there_are(config):
    command = [*TURNAX, "memory", config, "devices=8", "shard=true", "--json"]
    plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    parts = [plan["parts"][name] for name in ("weights", "optimizer", "reference")]
    assert parts == pytest.approx([4 * GB / 8, 8 * GB / 8, 4 * GB / 8], rel=0.01)
    assert sum(parts) + 4 * GB / 8 < plan["per_device_gb"] < 45


@pytest.mark.slow
def test_lora_on_one_device_and_what_to_change_if_it_is_too_small(config):
    plan = plan_memory(load_config(config, ["policy.lora_rank=16"]), device_gb=20)
    assert plan["parts"]["weights"] == pytest.approx(2 * GB + 0.16, rel=0.01)
    assert plan["parts"]["kv_cache"] == pytest.approx(8 * 4096 * 28 * 2 * 512 * 2 / 1e9)
    assert (20 < plan["per_device_gb"] < 30, plan["fits"]) == (True, False)
    assert [advice.split()[1] for advice in plan["advice"]] == [
        "shard=true,",
        "rollout.max_tokens.",
        "rollout.parallel.",
    ]


def test_a_plan_without_the_prompts_grows_the_default_context_as_a_run_does():
    config = load_config("game", ["rollout.turn_tokens=2000", "rollout.max_turns=3"])
    limits, _ = _lengths(config, None, [])
    assert limits.max_tokens == 1024 + 3 * 2000


def test_a_run_that_cannot_fit_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda _: 10**6)
    with pytest.raises(UserError, match=r"need at least.*shard=true.*policy\.lora_rank"):
        train(toy_config("Ascii"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_running_out_of_memory_names_the_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(
        HostLearner, "update", lambda *_: jax.numpy.ones((2**24, 2**24)).block_until_ready()
    )
    with pytest.raises(UserError, match=r"out of memory.*micro_batch_tokens.*rollout\.parallel"):
        train(toy_config("Ascii"), tmp_path, progress=False)
