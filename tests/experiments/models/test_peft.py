"""Against the PEFT library, in both directions. These need the `parity` extra."""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from support.parity import SIZES, gap_to, gap_to_transformers, needs, save_random
from support.runs import toy_config
from turnax.experiments import UserError, load_policy
from turnax.experiments.config.schema import PolicyConfig
from turnax.experiments.runs.export import write_model
from turnax.experiments.runs.policies import load_pretrained

pytestmark = needs("peft")

PATTERNS = {
    "target_modules": ["q_proj", "v_proj", "down_proj"],
    "rank_pattern": {"layers.1.self_attn.q_proj": 5, "down_proj": 1},
    "alpha_pattern": {r"^model\.layers\.0\..*v_proj": 11, "down_proj": 2},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = tmp_path_factory.mktemp("base")
    save_random(AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES)), folder)
    return folder


def save_adapter(base, folder, **options):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 3, "lora_alpha": 7} | options)
    theirs = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for name, weight in theirs.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    theirs.save_pretrained(folder)
    return theirs


def load(folder):
    return load_pretrained(PolicyConfig(name=str(folder)))


def with_new_adapters(policy):
    """The policy as it might be after LoRA training."""
    config = toy_config("Ascii", f"policy={policy}", "policy.lora_rank=2", "policy.lora_alpha=3")
    model, variables = load_policy(config, None)
    rng = np.random.default_rng(0)
    trained = jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype("f"), variables["lora"])
    return model, variables | {"lora": trained}


def gap_to_peft(adapter, model, variables):
    from peft import AutoPeftModelForCausalLM

    return gap_to(AutoPeftModelForCausalLM.from_pretrained(adapter), model, variables)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1},
        {"target_modules": ["o_proj", "up_proj"], "layers_to_transform": [0, 2]},
        PATTERNS,
        PATTERNS | {"use_rslora": True, "init_lora_weights": "gaussian"},
    ],
)
def test_an_adapter_that_peft_wrote_computes_what_it_does_there(base, tmp_path, options):
    theirs = save_adapter(base, tmp_path, **options)
    assert gap_to(theirs, *load(tmp_path)) < 1e-4
    assert gap_to(theirs, *load(base)) > 0.1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "changes",
    [
        {"target_modules": ["q_proj", "mlp.up_proj", "proj"]},
        {"target_modules": r".*\.1\..*_proj"},
        {"target_modules": None},
        {"exclude_modules": ["down_proj"]},
        {"target_modules": "all-linear", "exclude_modules": r".*\.mlp\..*"},
        {"target_modules": ["v_proj", "model.layers.0.mlp.up_proj"], "layers_to_transform": 1},
        {"target_modules": ["v_proj"], "layers_to_transform": [0], "layers_pattern": "layers"},
    ],
)
def test_matrices_that_the_config_does_not_target_are_ignored_as_in_peft(base, tmp_path, changes):
    whole = save_adapter(base, tmp_path, target_modules="all-linear")
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    ours = load(tmp_path)
    assert gap_to_peft(tmp_path, *ours) < 1e-4
    assert gap_to(whole, *ours) > 0.01


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(base, tmp_path, options, named):
    save_adapter(base, tmp_path, **options)
    with pytest.raises(UserError, match=f"unsupported adapter.* (sets|has) \\S*{named}"):
        load(tmp_path)


@pytest.mark.parametrize("start", ["model", "adapter"])
def test_peft_and_transformers_load_an_export_as_it_was_trained(base, tmp_path, start):
    save_adapter(base, tmp_path / "first", **PATTERNS)
    ours = with_new_adapters(base if start == "model" else tmp_path / "first")
    write_model(*ours, out := tmp_path / "out")
    config = json.loads((out / "adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(base)
    assert gap_to_peft(out / "adapter", *ours) < 1e-4
    assert gap_to_transformers(out / "adapter", *ours) < 1e-4
    assert gap_to_transformers(out, *ours) < 1e-4  # which would add any adapter that it found


def test_an_adapter_that_is_loaded_as_documented_stops_at_the_end_of_a_turn(base, tmp_path):
    import torch

    shutil.copytree(base, tmp_path / "base")
    for name in ("config.json", "generation_config.json"):
        path = tmp_path / "base" / name
        path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": 0}))
    model, variables = with_new_adapters(tmp_path / "base")
    end = model.chat.end_id
    assert end != 0
    write_model(model, variables, tmp_path / "out")

    page = (Path(__file__).parents[3] / "docs/adapters.md").read_text()
    code, names = re.search(r"```python\n(from peft .*?)```", page, re.DOTALL)[1], {}
    exec(code.replace("OUT", str(tmp_path / "out")), names)
    said = names["model"].generate(
        input_ids=torch.tensor([[70]]), max_new_tokens=4, sequence_bias=[[[end], 1e4]]
    )
    assert said.tolist() == [[70, end]]


def test_peft_loads_an_adapter_that_brings_its_base(quick_run, tmp_path):
    ours = with_new_adapters(quick_run)
    write_model(*ours, tmp_path / "out", adapter_only=True)
    assert gap_to_peft(tmp_path / "out", *ours) < 1e-4


def test_a_model_folder_with_an_adapter_in_it_is_what_transformers_makes_of_it(base, tmp_path):
    save_adapter(base, tmp_path)
    for path in base.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    assert gap_to_transformers(tmp_path, *load(tmp_path)) < 1e-4
    assert gap_to_transformers(base, *load(tmp_path)) > 0.1


def test_adapters_of_a_gemma_that_sees_go_both_ways(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
    parts = {"text_config": SIZES | {"head_dim": 8}, "vision_config": vision}
    config = AutoConfig.for_model("gemma3", **parts, mm_tokens_per_image=4)
    save_random(AutoModelForCausalLM.from_config(config), tmp_path / "base")
    theirs = save_adapter(tmp_path / "base", tmp_path / "theirs", target_modules=["v_proj"])
    assert gap_to(theirs, *load(tmp_path / "theirs")) < 1e-4
    ours = with_new_adapters(tmp_path / "theirs")
    write_model(*ours, tmp_path / "ours", adapter_only=True)
    assert gap_to_peft(tmp_path / "ours", *ours) < 1e-4
