"""Comparisons with transformers' own models, which need the `parity` extra."""

import importlib.util
import os

import numpy as np
import pytest

from support.models import logits, write_tokenizer

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "vocab_size": 320}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
TOKENS = np.random.default_rng(0).integers(256, size=90)


def needs(library):
    is_missing = not importlib.util.find_spec(library)
    is_optional = not os.environ.get("TURNAX_REQUIRE_PARITY")
    return pytest.mark.skipif(is_missing and is_optional, reason="needs the parity extra")


def gap_to(theirs, model, variables, tokens=TOKENS):
    """The largest difference between the logits of a PyTorch model and ours."""
    import torch

    with torch.no_grad():
        expected = theirs.eval()(torch.tensor(tokens[None])).logits[0].numpy()
    assert expected.std() > 0.1
    return np.abs(logits(model.arch, variables, tokens) - expected).max()


def gap_to_transformers(source, model, variables, tokens=TOKENS):
    import torch
    from transformers import AutoModelForCausalLM

    theirs = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return gap_to(theirs, model, variables, tokens)


def save_random(theirs, folder):
    import torch

    torch.manual_seed(0)
    for name, weight in theirs.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm" in name), std=0.2)
    theirs.save_pretrained(folder)
    write_tokenizer(folder)
