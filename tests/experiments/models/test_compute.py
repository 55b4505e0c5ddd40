"""What a GPU and a TPU would run, lowered for them without the hardware."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from support.runs import context_and_weights, quick_config
from turnax.algos import update
from turnax.algos.policy import decoding
from turnax.algos.policy.fused_attention import KERNELS
from turnax.experiments.core.devices import mesh
from turnax.experiments.inference.scoring import trained_rows
from turnax.experiments.models import compute
from turnax.experiments.rollout import compiled
from turnax.experiments.rollout.request import RolloutRequest
from turnax.experiments.training.parts import policy_objective
from turnax.experiments.training.stage import fresh_optimizer_state


@pytest.fixture(scope="module")
def game():
    context, variables = context_and_weights(quick_config())
    return context, jax.device_get(variables)


@pytest.fixture(params=[("tpu", "tpu"), ("gpu", "cuda")], ids=["tpu", "cuda"])
def lower(request, game, monkeypatch):
    """Lowers `function(arch, *args)`, and checks that its products are in bfloat16."""
    kind, platform = request.param
    # cuDNN's lowering asks the GPU for its version.
    monkeypatch.setitem(KERNELS, "cudnn", functools.partial(KERNELS["cudnn"], implementation="xla"))
    how = compute.preferred_compute(game[0].model.arch, "auto", kind)
    arch = dataclasses.replace(game[0].model.arch, compute=how)

    def run(function, *args):
        leaves, tree = jax.tree.flatten(args)
        flat = jax.jit(lambda *x: jax.tree.leaves(function(arch, *tree.unflatten(x))))
        with jax.default_matmul_precision(None):
            text = jax.export.export(flat, platforms=[platform])(*leaves).mlir_module()
        assert re.search(r"dot_general.*\(tensor<\w*xbf16>, tensor<\w*xbf16>\) -> \S*xf32", text)
        return platform, text

    return run


def test_the_update_lowers(game, lower):
    (context, variables), tokens = game, np.arange(80, dtype=np.int32).reshape(2, 40)
    zeros, turn = np.zeros(tokens.shape, np.float32), tokens % 2 - 1
    rows = trained_rows(context.tokenized.prefix, tokens, turn, old_logp=zeros, advantages=zeros)
    objective, _ = policy_objective(context.config, context.limits, "float32")
    state = update.TrainState(variables, {}, jax.device_get(fresh_optimizer_state(variables)))

    def step(arch, *args):
        def on_device(state, batch, *rest):
            return update.update(arch, state, jax.tree.map(lambda x: x[0], batch), *rest)

        whole, split = PartitionSpec(), PartitionSpec(update.AXIS)
        specs = {"in_specs": (whole, split, whole, whole), "out_specs": whole, "check_vma": False}
        return jax.shard_map(on_device, mesh=mesh(context.learner.devices), **specs)(*args)

    batch = context.learner.batch(rows, 1.0)
    platform, text = lower(step, state, batch, objective, update.Optimizer(1e-3))
    assert ("tpu_custom_call" in text) == (platform == "tpu")


def test_compiled_rollouts_lower(game, lower):
    (context, variables), request = game, RolloutRequest("train", np.arange(2), 1, 1.0, (0,))
    shared, rows = context.rollouts.arguments(variables, request)
    lower(lambda arch, *args: compiled.run_episodes(arch, context.limits, *args), *shared, *rows)


def test_hosted_rollouts_lower(game, lower):
    def next_token(arch, variables, prefix, blocks, noise):
        layers = decoding.unstack_layers(arch, variables, prefix)
        weights = decoding.with_layers(arch, variables, layers)
        cache = decoding.empty_cache(arch, 64)
        hidden, _ = decoding.extend(decoding.forward_fns(arch), weights, cache, blocks)
        return decoding.next_token(arch, weights.unembedding, 1.0, hidden, noise)

    blocks = decoding.Blocks(*(np.ones(shape, np.int32) for shape in [(4, 600), 4, (4, 8), 4]))
    _, text = lower(next_token, game[1], game[0].tokenized.prefix, blocks, np.zeros(4, np.float32))
    assert "tpu_custom_call" not in text  # on several devices, JAX would refuse it in a plain jit


@pytest.mark.parametrize(
    ("width", "flags", "precision", "expected"),
    [
        (64, {"avx512_bf16"}, "auto", "float32"),
        (4096, {"avx512_bf16"}, "auto", "bfloat16"),
        (4096, {"avx2"}, "auto", "float32"),
        (4096, {"amx_bf16"}, "float32", "float32"),
    ],
)
def test_a_cpu_uses_bfloat16_where_it_pays(game, monkeypatch, width, flags, precision, expected):
    monkeypatch.setattr(compute, "cpu_flags", lambda: flags)
    arch = dataclasses.replace(game[0].model.arch, width=width)
    assert compute.preferred_compute(arch, precision, "cpu").dtype == expected


@pytest.mark.parametrize(
    ("kernel", "warning"),
    [
        (functools.partial(KERNELS["cudnn"], implementation="xla"), None),
        (lambda q, k, v, mask: q, "its results differ"),
        (KERNELS["cudnn"], "cudnn attention is not used"),
    ],
)
def test_a_kernel_is_used_only_if_it_passes_a_trial(game, monkeypatch, caplog, kernel, warning):
    monkeypatch.setitem(compute._KERNELS, "cpu", "cudnn")
    monkeypatch.setitem(KERNELS, "cudnn", kernel)
    how = compute.choose_compute(game[0].model.arch, "bfloat16", jax.devices("cpu")[0])
    assert how.fused_attention == (None if warning else "cudnn")
    assert warning in caplog.text if warning else not caplog.text
