"""Granite, Qwen3 MoE and Qwen3.5 against transformers' own models."""

import copy
import json

import jax
import numpy as np
import pytest

from support.families import FAMILIES
from support.models import relative_error
from support.parity import SIZES, TOKENS, gap_to, gap_to_transformers, needs, save_random
from support.runs import toy_config
from turnax.algos.policy.transformer import Transformer
from turnax.experiments import export, train
from turnax.experiments.config.schema import PolicyConfig
from turnax.experiments.models.weights import trainable, write_weights
from turnax.experiments.runs.export import write_model
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.runs.policies import load_pretrained, trained_policy

pytestmark = needs("torch")

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def saved_by_transformers(folder, config):
    from transformers import AutoConfig, AutoModelForCausalLM

    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(config)))
    save_random(theirs, folder)
    return theirs


def load(folder):
    return load_pretrained(PolicyConfig(name=str(folder)))


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_of_a_small_random_model_and_of_its_export(tmp_path, family):
    import torch
    from transformers import AutoModelForCausalLM

    theirs = saved_by_transformers(tmp_path / "model", FAMILIES[family])
    model, variables = load(tmp_path / "model")
    write_model(model, variables, tmp_path / "export")
    assert gap_to_transformers(tmp_path / "export", model, variables) < 1e-3

    tokens = TOKENS + 1  # transformers gives the padding token's embedding no gradient
    direction = np.random.default_rng(0).standard_normal((1, len(tokens), 320), np.float32)
    (theirs(torch.tensor(tokens[None])).logits * torch.tensor(direction)).sum().backward()

    def total(variables):
        return (Transformer(model.arch).apply(variables, tokens[None]) * direction).sum()

    grads = jax.jit(jax.grad(total))(jax.tree.map(np.asarray, trainable(variables)))
    write_weights(tmp_path / "export", model.arch, jax.device_get(grads))
    ours = dict(AutoModelForCausalLM.from_pretrained(tmp_path / "export").named_parameters())
    assert gap_to(theirs, model, variables) < 1e-3
    for name, weight in theirs.named_parameters():
        assert relative_error(ours[name].detach().numpy(), weight.grad.numpy()) < 1e-3, name


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3", {"head_dim": 16, "rope_scaling": YARN, "max_position_embeddings": 40}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 2}, "max_position_embeddings": 64}),
        (
            "llama",
            {"rope_scaling": YARN | {"beta_fast": 4, "truncate": False, "attention_factor": 1.3}},
        ),
        ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("qwen3_5", {"rope_parameters": YARN | {"rope_theta": 50.0, "partial_rotary_factor": 0.5}}),
        (
            "qwen3_5",
            {"layer_types": None, "full_attention_interval": 3, "partial_rotary_factor": 0.5},
        ),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 3}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 9, "mlp_only_layers": []}),
    ],
)
def test_yarn_and_other_keys_that_a_user_writes(tmp_path, family, keys):
    config = FAMILIES.get(family, SIZES | {"model_type": family}) | keys
    saved_by_transformers(tmp_path, config)
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, variables = load(tmp_path)
    assert gap_to_transformers(tmp_path, model, variables) < 1e-3
    if family in ("qwen2", "qwen3"):
        assert model.context_length == 128


def saved_multimodal(folder, family):
    from transformers import AutoConfig, AutoModelForImageTextToText

    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    parts = {"text_config": copy.deepcopy(FAMILIES[family]), "vision_config": vision}
    theirs = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **parts))
    save_random(theirs, folder)
    return theirs


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_model_inside_a_qwen_that_sees(tmp_path, family):
    theirs = saved_multimodal(tmp_path / "model", family)
    ours = load(tmp_path / "model")
    write_model(*ours, tmp_path / "export")
    assert gap_to(theirs, *ours) < 1e-3
    assert gap_to_transformers(tmp_path / "export", *ours) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granite4_moe", "qwen3_moe", "qwen3_5_moe"])
def test_peft_and_turnax_read_the_adapter_of_a_run_as_it_was_trained(tmp_path, family):
    from peft import AutoPeftModelForCausalLM

    if family == "qwen3_5_moe":
        saved_multimodal(tmp_path / "base", family)
    else:
        saved_by_transformers(tmp_path / "base", FAMILIES[family])
    keys = f"policy={tmp_path / 'base'}", "policy.lora_rank=2", "rl.learning_rate=0.05", "devices=1"
    train(toy_config("Ascii", *keys), tmp_path / "run", progress=False)
    export(tmp_path / "run", tmp_path / "model")
    trained = trained_policy(RunFolder(tmp_path / "run"))
    assert gap_to_transformers(tmp_path / "base", *trained) > 0.1
    assert gap_to_transformers(tmp_path / "model", *trained) < 1e-3
    assert gap_to_transformers(tmp_path / "model", *load(tmp_path / "model/adapter")) < 1e-3
    assert (
        gap_to(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "model/adapter"), *trained)
        < 1e-3
    )
