"""What XLA makes of the real programs for an H100. `make test-gpu-compile` runs these.

The models have Qwen2.5-1.5B's widths. Most have two layers, since the counts are for each layer.
"""

import dataclasses
import functools

import pytest

from turnax.experiments.config.loading import load_config
from turnax.experiments.models.hf_config import read_architecture
from turnax.experiments.studies.benchmark.workloads import WORKLOADS
from turnax.experiments.studies.h100 import estimate, target
from turnax.experiments.studies.h100.programs import lower_programs
from turnax.scripts import estimate_h100

pytestmark = pytest.mark.gpu_compile

CASES = {
    "2 KV heads": {},
    "8 KV heads": {"kv_heads": 8},
    "LoRA": {"rank": 16},
    "8 sharded devices": {"overrides": ("devices=8", "shard=true", "rl.tasks=128")},
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@functools.cache
def programs(kv_heads=2, rank=0, overrides=(), **changes):
    settings = WORKLOADS["sop-1.5b"].model | {"model_type": "qwen2", "num_hidden_layers": 2}
    if kv_heads != 2:
        settings |= {"num_key_value_heads": kv_heads, "num_attention_heads": 16}
    arch = read_architecture(settings, "a test")
    arch = dataclasses.replace(arch, lora_rank=rank)
    return lower_programs(arch, load_config(estimate_h100.CONFIG, overrides), 600, **changes)


@each_case
def test_a_decoding_pass_waits_once_and_reads_its_cache_and_weights_where_they_lie(case):
    figures = estimate.decoding_figures(programs(**case))
    assert programs(**case).rows == 128
    assert (figures["waits"], figures["collectives"], figures["weight_copies"]) == (1, 0, 0)
    assert figures["cache_reads"] == pytest.approx(1, abs=0.01)


@each_case
def test_a_pass_of_prefill_waits_once(case):
    figures = estimate.prefill_figures(programs(**case))
    assert (figures["waits"], figures["collectives"], figures["weight_copies"]) == (1, 0, 0)


@each_case
def test_a_micro_batch_neither_casts_the_weights_nor_makes_a_gradient_of_its_own(case):
    figures = estimate.update_figures(programs(**case))
    assert figures["waits"] <= 5  # its own, and those of the loops over chunks of logits
    assert figures["weight_copies"] < 0.5


@pytest.mark.parametrize(
    ("name", "layers", "collectives"), [("Qwen3-30B-A3B", 2, 6), ("Qwen3.5-9B", 4, 0)]
)
def test_experts_and_recurrences_keep_to_the_counts(name, layers, collectives):
    """Sharded experts take two collectives a layer, and the loop two to agree on its end."""
    own = estimate_h100.figures_of(estimate_h100.larger_programs(name, num_hidden_layers=layers))
    for figures in own["decoding"], own["prefill"]:
        assert figures["waits"] == 1
        assert figures["weight_copies"] < 0.001  # a convolution's few weights are in no matmul
        assert figures["collectives"] <= collectives
    assert own["decoding"]["cache_reads"] == pytest.approx(1, abs=0.01)
    assert own["update"]["waits"] <= 5


def test_the_counts_show_what_a_cpus_way_would_cost():
    pooled = programs(caches_rows=False, keeps_rounded=False)
    decoding = estimate.decoding_figures(pooled)
    assert decoding["waits"] > 1
    assert decoding["weight_copies"] > 0.5
    assert estimate.update_figures(pooled)["weight_copies"] > 0.9


def test_deterministic_leaves_no_scatter_that_adds_in_any_order():
    def unordered(**flags):
        text = target.compiled(programs().update, **flags).as_text()
        scatters = (line for line in text.splitlines() if " scatter(" in line)
        return [x for x in scatters if "scatter-add" in x and "unique_indices=true" not in x]

    assert unordered()
    assert not unordered(xla_gpu_deterministic_ops=True)


def test_the_whole_model_fits_in_one_wave_and_is_fast_on_paper():
    figures = estimate_h100.figures()
    assert figures["rows"] == 128
    assert figures["decoding"]["tokens_per_second"] > 15_000
    assert figures["update"]["share_of_peak"] > 0.28
