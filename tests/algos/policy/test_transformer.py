"""The transformer as a flax module, and with a kind of mixer that turnax does not have."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support.models import ARCH, plain_logits, random_variables, relative_error
from turnax.algos.policy.architecture import BlockSpec
from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.initialization import init_variables
from turnax.algos.policy.inputs import Inputs, plain_sequences
from turnax.algos.policy.layers import Linear
from turnax.algos.policy.mlp import MLPSpec
from turnax.algos.policy.transformer import Transformer
from turnax.experiments.models.weights import by_layer

TOKENS = np.random.default_rng(0).integers(50, size=(3, 9))
UNROLLED = ComputeConfig(unroll=True)


@dataclasses.dataclass(frozen=True)
class RunningSumSpec:
    """A recurrence, whose cache is one state for each of the three sequences."""

    is_recurrent = False  # it needs no cache of rows

    def build(self, arch, compute):
        return RunningSum(arch, compute, parent=None)

    def empty_cache(self, slots, rows, compute):
        return {"sum": jnp.zeros((len(TOKENS), ARCH.width))}

    def matmul_weights(self, width):
        return width**2

    def saved_width(self, width):
        return width


class RunningSum(nn.Module):
    arch: object
    compute: object

    @nn.compact
    def __call__(self, x, inputs, layer, prefix, cache):
        sums = Linear(self.arch, self.compute, self.arch.width, name="sum_proj")(x).cumsum(1)
        if cache is not None:
            sums += cache["sum"][:, None]
        return inputs.select(sums), {"sum": sums[:, -1]}


HYBRID = dataclasses.replace(
    ARCH, layers=4, period=(BlockSpec(RunningSumSpec(), MLPSpec(8)), *ARCH.period)
)


@pytest.mark.parametrize("compute", [ComputeConfig(), UNROLLED], ids=["scanned", "unrolled"])
@pytest.mark.parametrize("layout", [dict, by_layer], ids=["stacks", "lists"])
def test_it_is_a_flax_module_that_gives_a_plain_llamas_logits(compute, layout):
    model, variables = Transformer(ARCH, compute), random_variables(ARCH)
    shapes = jax.eval_shape(model.init, jax.random.key(0), TOKENS)
    assert jax.tree.map(jnp.shape, shapes) == jax.tree.map(jnp.shape, variables)
    expected = np.stack([plain_logits(ARCH, variables, row) for row in TOKENS])
    assert relative_error(jax.jit(model.apply)(layout(variables), TOKENS), expected) < 1e-5


def test_unlike_layers_alternate_and_the_scan_compiles_one_period():
    layers = random_variables(HYBRID)["params"]["layers"]
    assert layers["block_0"]["sum_proj"]["weight"].shape == (2, 16, 16)
    assert layers["block_0"]["up_proj"]["weight"].shape == (2, 8, 16)
    assert layers["block_1"]["up_proj"]["weight"].shape == (2, 24, 16)

    def products(count):
        arch = dataclasses.replace(HYBRID, layers=count)
        program = jax.jit(Transformer(arch).apply).lower(random_variables(arch), TOKENS)
        return program.as_text().count("dot_general")

    assert products(4) == products(12)
    with pytest.raises(ValueError, match="3 layers are not whole periods of 2"):
        dataclasses.replace(HYBRID, layers=3)


def test_each_mixer_decodes_with_its_own_cache_what_training_computes():
    variables, model = random_variables(HYBRID), Transformer(HYBRID, UNROLLED)
    expected = Transformer(HYBRID).apply(variables, TOKENS)

    @jax.jit
    def extend(cache, start, tokens):
        positions = start + plain_sequences(tokens).positions
        inputs = Inputs(tokens, positions, write=positions + 9 * jnp.arange(3)[:, None])
        hidden, cache = model.bind(variables).hidden_states(inputs, None, cache)
        return model.bind(variables).logits(hidden), cache

    logits, cache = [], model.empty_cache(TOKENS.size)
    for start in (0, 3, 6):
        new, cache = extend(cache, start, TOKENS[:, start : start + 3])
        logits.append(new)
    assert relative_error(jnp.hstack(logits), expected) < 1e-5


@pytest.mark.parametrize("compute", [ComputeConfig(), UNROLLED], ids=["scanned", "unrolled"])
def test_the_wanted_tokens_get_the_states_that_they_have_among_all(compute):
    model, inputs = (
        Transformer(HYBRID, compute).bind(random_variables(HYBRID)),
        plain_sequences(TOKENS),
    )
    wanted = np.array([[0, 8], [4, 4], [7, 2]])
    some, _ = model.hidden_states(inputs._replace(wanted=wanted))
    every, _ = model.hidden_states(inputs)
    assert relative_error(some, every[np.arange(3)[:, None], wanted]) < 1e-6


def test_inputs_and_weights_of_the_wrong_shape_are_refused():
    variables = random_variables(ARCH)
    with pytest.raises(AssertionError, match="assert_shape"):
        Transformer(ARCH).bind(variables).hidden_states(Inputs(TOKENS, np.arange(9)[None]))
    with pytest.raises(AssertionError, match="assert_shape"):
        Transformer(dataclasses.replace(ARCH, vocab_size=40)).apply(variables, TOKENS)


def test_a_seed_gives_the_weights_that_it_gave_in_every_release():
    """A stored run that trained adapters on the tiny policy makes its base again from the seed."""
    variables = init_variables(dataclasses.replace(ARCH, lora_rank=2), jax.random.key(0))
    layers = variables["params"]["layers"]
    drawn = [
        variables["params"]["embed_tokens"]["weight"][3, 5],
        layers["q_proj"]["weight"][1, 3, 5],
        layers["down_proj"]["weight"][0, 3, 5],
        variables["lora"]["layers"]["v_proj"]["down"][1, 1, 5],
    ]
    assert drawn == pytest.approx([0.20488679, -0.02870113, 0.04960724, -0.14898133], abs=1e-7)
