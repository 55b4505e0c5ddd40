import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.models import relative_error, write_model
from support.runs import toy_config
from turnax.experiments import UserError, train
from turnax.experiments.config.schema import PolicyConfig
from turnax.experiments.models.weights import trainable
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.runs.policies import load_pretrained, trained_policy


def load(folder):
    return load_pretrained(PolicyConfig(name=str(folder)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "unsupported architecture.*'gpt2'"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope' RoPE"),
        ({"rope_scaling": {"type": "yarn", "factor": -2}}, "YaRN's numbers"),
        (
            {"rope_scaling": {"type": "yarn", "factor": 2}, "rope_parameters": {"rope_theta": 9}},
            "hides its rope_parameters",
        ),
        ({"model_type": "qwen3_5", "text_config": {}, "rope_scaling": {"a": 1}}, "inside that"),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba"] * 2}, "Mamba layers"),
        ({"model_type": "granitemoe", "num_experts_per_tok": 9}, "8 experts, and 9"),
        ({"use_sliding_window": True}, "sliding-window"),
        ({"hidden_act": "gelu"}, "activation is 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"num_key_value_heads": 3}, "impossible sizes"),
        ({"hidden_size": "wide"}, "bad value"),
        ({"intermediate_size": 32}, "has shape"),
        ({"num_hidden_layers": 3}, "lacks 9 weights"),
        ({"num_hidden_layers": 1}, "has a weight, model.layers.1"),
        ({"vocab_size": 10}, "the tokenizer in .* has"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        load(write_model(tmp_path, **changes))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_cut_off_or_missing_file_is_explained(tmp_path, name):
    file = write_model(tmp_path) / name
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(UserError, match=name.split(".")[0]):
        load(tmp_path)
    file.unlink()
    with pytest.raises(UserError, match=name.split(".")[0]):
        load(tmp_path)


def test_a_model_without_a_chat_template_is_refused(tmp_path):
    with pytest.raises(UserError, match="no chat template"):
        load(write_model(tmp_path, template=None))


def test_shards_load_as_one_file_does(tmp_path, llama_folder):
    tensors = load_file(write_model(tmp_path) / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    shard_of = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({k: v for k, v in tensors.items() if shard_of[k] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    assert relative_error(load(tmp_path)[1], load(llama_folder)[1]) == 0


def test_bfloat16_weights_move_at_a_learning_rate_of_1e_minus_6(tmp_path):
    file = write_model(tmp_path / "model") / "model.safetensors"
    save_file({k: v.astype(ml_dtypes.bfloat16) for k, v in load_file(file).items()}, file)
    config = toy_config("Ascii", f"policy={file.parent}", "rl.learning_rate=1e-6", "steps=1")
    train(config, tmp_path / "run", progress=False)
    before, after = (
        np.float32(trainable(variables)["params"]["layers"]["up_proj"]["weight"])
        for _, variables in (load(file.parent), trained_policy(RunFolder(tmp_path / "run")))
    )
    assert np.median(np.abs(after - before)) == pytest.approx(1e-6, rel=0.1)
