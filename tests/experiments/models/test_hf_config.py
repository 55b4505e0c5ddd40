"""Keys of a `config.json`. `test_parity.py` checks what they compute against transformers."""

import pytest

from turnax.experiments import UserError
from turnax.experiments.models.hf_config import FAMILIES, read_architecture

SIZES = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    "family", ["gemma3_text", "ministral", "mistral", "qwen2", "qwen3", "smollm3"]
)
def test_layer_types_choose_the_layers_with_a_window(family):
    keys = {"model_type": family, "sliding_window": 4, "use_sliding_window": True}
    keys["layer_types"] = ["full_attention", "sliding_attention"]
    (block,) = read_architecture(SIZES | keys, "test").period
    assert [x.window for x in block.mixer.layer_types] == [None, 4]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("key", "value"), [("is_causal", False), ("per_layer_config", {"0": {"rms_norm_eps": 1.0}})]
)
def test_a_key_that_any_family_obeys_and_turnax_cannot_is_named(family, key, value):
    with pytest.raises(UserError, match=key):
        read_architecture(SIZES | {"model_type": family, key: value}, "test")
