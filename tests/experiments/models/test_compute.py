"""What a GPU and a TPU would run, lowered for them without the hardware."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from support.models import llama
from support.runs import player_and_weights, quick_config, toy_config
from turnax.algos import update
from turnax.algos.batch import trained_rows
from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.generation import PassShape
from turnax.algos.policy.transformer import Transformer
from turnax.experiments import train
from turnax.experiments.core.placement import place
from turnax.experiments.inference import programs
from turnax.experiments.inference.engine import Engine
from turnax.experiments.inference.speculation import Drafter
from turnax.experiments.models import compute
from turnax.experiments.models.memory import rows_that_fit, tokens_that_fit
from turnax.experiments.rollout.request import RolloutRequest
from turnax.experiments.training.learner import HostLearner
from turnax.experiments.training.optimizer import optimizer_of
from turnax.experiments.training.parts import policy_objective

CUDNN_CALLS = "__cudnn$fmhaScaleBiasSoftmax", "__cudnn$fmhaScaleBiasSoftmaxBackward"
UNCHECKED = [jax.export.DisabledSafetyCheck.custom_call(name) for name in CUDNN_CALLS]
TWO = tuple(jax.devices()[:2])


@pytest.fixture(scope="module")
def game():
    player, variables = player_and_weights(quick_config())
    return player, jax.device_get(variables)


@pytest.fixture(params=[("tpu", "tpu"), ("gpu", "cuda")], ids=["tpu", "cuda"])
def lower(request, game, monkeypatch):
    """Lowers `function(model, *args)`, and checks that its products are in bfloat16."""
    kind, platform = request.param
    # cuDNN's wrapper asks which version is installed, and on which GPU.
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 92200)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: False)
    how = compute.preferred_compute(game[0].model.arch, "auto", kind)
    model = Transformer(game[0].model.arch, dataclasses.replace(how, unroll=False))

    def run(function, *args):
        leaves, tree = jax.tree.flatten(args)
        flat = jax.jit(lambda *x: jax.tree.leaves(function(model, *tree.unflatten(x))))
        with jax.default_matmul_precision(None):
            text = jax.export.export(flat, platforms=[platform], disabled_checks=UNCHECKED)(
                *leaves
            ).mlir_module()
        assert re.search(r"dot_general.*\(tensor<\w*xbf16>, tensor<\w*xbf16>\) -> \S*xf32", text)
        return platform, text

    return run


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("packing", ["tree", "flat"])
def test_the_update_lowers(game, lower, shard, packing):
    (player, variables), tokens = game, np.arange(80, dtype=np.int32).reshape(2, 40)
    zeros, turn = np.zeros(tokens.shape, np.float32), tokens % 2 - 1
    rows = trained_rows(player.tokenized.prefix, tokens, turn, old_logp=zeros, advantages=zeros)
    objective, _ = policy_objective(quick_config(), player.limits, "float32")
    optimizer = optimizer_of(quick_config(), "rl", 1e-3)
    opt_state = optimizer.transformation().init(variables)
    state = place(update.TrainState(variables, {}, opt_state), TWO, shard)

    def program_of(model):
        return HostLearner(model, TWO, 128, packing).program(state, rows, objective, optimizer)

    def step(model, *arguments):
        with jax.ensure_compile_time_eval():
            program, _ = program_of(model)
        return program(*arguments)

    platform, text = lower(step, *program_of(player.model.transformer)[1])
    assert {"tpu": "tpu_custom_call", "cuda": "__cudnn$fmha"}[platform] in text
    assert bool(re.search(r"all_gather.*xbf16>", text)) == ("reduce_scatter" in text) == shard


def test_compiled_rollouts_lower(game, lower):
    (player, variables), request = game, RolloutRequest("train", np.arange(2), 1, 1.0, (0,))
    loop, starts = player.rollouts.loop, player.rollouts.starts(request)
    lower(lambda model, *args: loop.replace(model=model).play(*args, 1.0, 0), variables, starts)


@pytest.mark.parametrize("shard", [False, True])
def test_hosted_rollouts_lower(game, lower, shard):
    model, prefix = game[0].model.transformer, game[0].tokenized.prefix
    weights = programs.sampler_weights(model, TWO, place(game[1], TWO, shard), prefix)

    def generate(model, *inputs):
        compiled = programs.sampler_programs(weights, model, TWO)
        return compiled.generate(shape)(inputs[0], compiled.empty_cache(1200, 2), *inputs[1:])

    shape, in_rows = PassShape(2, 4, 512), dataclasses.replace(model.compute, caches_rows=True)
    *inputs, _ = Engine(Transformer(model.arch, in_rows), prefix, 4, 600, TWO)._inputs([1], 0, 8)
    _, text = lower(generate, weights, *inputs, Drafter([]).table)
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
        ("splash", False, None),
        ("splash", True, "its results differ"),
        ("cudnn", False, "cudnn attention is not used"),
    ],
)
def test_a_kernel_is_used_only_if_it_passes_a_trial(
    game, monkeypatch, caplog, backend, is_broken, warning
):
    preferred = ComputeConfig("bfloat16", tree_attention=backend)
    monkeypatch.setattr(compute, "preferred_compute", lambda *_: preferred)
    if is_broken:
        monkeypatch.setattr(compute, "attend_tree", lambda q, *_: q)
    how = compute.choose_compute(game[0].model.arch, "bfloat16", jax.devices("cpu")[0])
    assert how.tree_attention == ("xla" if warning else backend)
    assert warning in caplog.text if warning else not caplog.text


def test_the_defaults_follow_an_accelerators_memory(game, monkeypatch):
    arch = dataclasses.replace(
        llama(game[0].model.arch.vocab_size, 3584, 18944, 28, 28, 4, 128), lora_rank=16
    )
    model, config = (
        dataclasses.replace(game[0].model, arch=arch),
        quick_config("precision=bfloat16"),
    )

    def defaults(gb):
        monkeypatch.setattr(compute, "memory_limit", lambda _: gb * 10**9)
        placed = compute.on_devices(model, config, TWO[:1], trains=True).transformer
        return rows_that_fit(placed, 4096, TWO[:1]), tokens_that_fit(placed)

    assert [defaults(gb) for gb in (18, 60)] == [(13, 1024), (147, 4096)]


@pytest.mark.parametrize(("precision", "most"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_a_cpu_can_train_in_an_accelerators_way(monkeypatch, tmp_path, precision, most):
    preferred = compute.preferred_compute
    monkeypatch.setattr(compute, "preferred_compute", lambda *x: preferred(*x[:2], "gpu"))
    config = toy_config("Ascii", "steps=2", f"precision={precision}")
    rows = train(config, tmp_path, progress=False)[1:]
    assert all(row["analysis/logp_gap/max"] < most for row in rows)
    assert all(row["train/grad_norm"] > 0 for row in rows)
