"""What a GPU and a TPU would run, lowered for them without the hardware."""

import contextlib
import dataclasses
import re

import jax
import numpy as np
import pytest

from support.runs import context_and_weights, quick_config
from turnax.algos import update
from turnax.algos.policy import decoding
from turnax.algos.policy.generation import PassShape
from turnax.experiments.core.placement import place
from turnax.experiments.inference import model_runner
from turnax.experiments.inference.engine import Engine
from turnax.experiments.inference.scoring import trained_rows
from turnax.experiments.models import compute
from turnax.experiments.models.memory import rows_that_fit, tokens_that_fit
from turnax.experiments.rollout import compiled
from turnax.experiments.rollout.request import RolloutRequest
from turnax.experiments.training.learner import Learner
from turnax.experiments.training.parts import policy_objective
from turnax.experiments.training.stage import fresh_optimizer_state

UNCHECKED = [jax.export.DisabledSafetyCheck.custom_call("__gpu$xla.gpu.triton")]
TWO = tuple(jax.devices()[:2])


@pytest.fixture(scope="module")
def game():
    context, variables = context_and_weights(quick_config())
    return context, jax.device_get(variables)


@pytest.fixture(params=[("tpu", "tpu"), ("gpu", "cuda")], ids=["tpu", "cuda"])
def lower(request, game, monkeypatch):
    """Lowers `function(arch, *args)`, and checks that its products are in bfloat16."""
    kind, platform = request.param
    with contextlib.suppress(ImportError):  # newer JAX asks which GPU a kernel is for
        from jax._src import gpu_info

        monkeypatch.setattr(gpu_info, "get_device_kind", lambda: "NVIDIA H100")
    how = compute.preferred_compute(game[0].model.arch, "auto", kind)
    arch = dataclasses.replace(game[0].model.arch, compute=how)

    def run(function, *args):
        leaves, tree = jax.tree.flatten(args)
        flat = jax.jit(lambda *x: jax.tree.leaves(function(arch, *tree.unflatten(x))))
        with jax.default_matmul_precision(None):
            text = jax.export.export(flat, platforms=[platform], disabled_checks=UNCHECKED)(
                *leaves
            ).mlir_module()
        assert re.search(r"dot_general.*\(tensor<\w*xbf16>, tensor<\w*xbf16>\) -> \S*xf32", text)
        return platform, text

    return run


@pytest.mark.parametrize("shard", [False, True])
def test_the_update_lowers(game, lower, shard):
    (context, variables), tokens = game, np.arange(80, dtype=np.int32).reshape(2, 40)
    zeros, turn = np.zeros(tokens.shape, np.float32), tokens % 2 - 1
    rows = trained_rows(context.tokenized.prefix, tokens, turn, old_logp=zeros, advantages=zeros)
    objective, _ = policy_objective(context.config, context.limits, "float32")
    state = place(update.TrainState(variables, {}, fresh_optimizer_state(variables)), TWO, shard)

    def step(arch, *args):
        program, arguments = Learner(arch, TWO, 128)._program(*args)
        return program(*arguments)

    batch = Learner(context.model.arch, TWO, 128).batch(rows, 1.0)
    platform, text = lower(step, state, batch, objective, update.Optimizer(1e-3))
    assert {"tpu": "tpu_custom_call", "cuda": "triton"}[platform] in text
    assert bool(re.search(r"all_gather.*xbf16>", text)) == ("reduce_scatter" in text) == shard


def test_compiled_rollouts_lower(game, lower):
    (context, variables), request = game, RolloutRequest("train", np.arange(2), 1, 1.0, (0,))
    shared, rows = context.rollouts.arguments(variables, request)
    lower(lambda arch, *args: compiled.run_episodes(arch, context.limits, *args), *shared, *rows)


@pytest.mark.parametrize("shard", [False, True])
def test_hosted_rollouts_lower(game, lower, shard):
    def generate(arch, variables, prefix, *inputs):
        programs = model_runner._compiled(arch, TWO)
        unstacked, cache = decoding.unstack_layers(arch, variables), programs.empty_cache(64)
        weights = decoding.sampler_weights(
            arch, unstacked, programs.prefill_prefix(variables, prefix)
        )
        return programs.generate(PassShape(2, 4))(weights, cache, *inputs)

    prefix = game[0].tokenized.prefix
    engine = Engine(game[0].model.arch, prefix, 4, 600, TWO)
    _, text = lower(generate, place(game[1], TWO, shard), prefix, *engine._inputs([1], 0, 8))
    assert "tpu_custom_call" not in text
    assert ("all_to_all" in text) == shard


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
    ("backend", "is_broken", "warning"),
    [
        ("interpreter", False, None),
        ("interpreter", True, "its results differ"),
        ("triton", False, "triton attention is not used"),
    ],
)
def test_a_kernel_is_used_only_if_it_passes_a_trial(
    game, monkeypatch, caplog, backend, is_broken, warning
):
    monkeypatch.setitem(compute._KERNELS, "cpu", backend)
    if is_broken:
        monkeypatch.setattr(compute, "attend_fused", lambda q, *_: q)
    how = compute.choose_compute(game[0].model.arch, "bfloat16", jax.devices("cpu")[0])
    assert how.fused_attention == (None if warning else backend)
    assert warning in caplog.text if warning else not caplog.text


def test_the_defaults_follow_an_accelerators_memory(game, monkeypatch):
    sizes = {"layers": 28, "width": 3584, "mlp_width": 18944, "heads": 28, "kv_heads": 4}
    arch = dataclasses.replace(game[0].model.arch, **sizes, head_dim=128, lora_rank=16)
    model, config = (
        dataclasses.replace(game[0].model, arch=arch),
        quick_config("precision=bfloat16"),
    )

    def defaults(gb):
        monkeypatch.setattr(compute, "memory_limit", lambda _: gb * 10**9)
        arch = compute.on_devices(model, config, TWO[:1], trains=True).arch
        return rows_that_fit(arch, 4096, TWO[:1]), tokens_that_fit(arch)

    assert [defaults(gb) for gb in (18, 24, 60)] == [(5, 1024), (14, 2048), (65, 4096)]
