"""Counts what would make the compiled programs slow, and works out their speed on paper.

A kernel takes as long as its memory traffic or its arithmetic, whichever is longer. Starting one is
taken to be free, so these are upper bounds.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.attention import AttentionSpec
from turnax.algos.policy.initialization import weight_shapes
from turnax.algos.policy.row_cache import RowKV
from turnax.experiments.studies.h100.hlo import Program
from turnax.experiments.studies.h100.kernels import Kernel, kernels, main_loop
from turnax.experiments.studies.h100.programs import Programs
from turnax.experiments.studies.h100.target import PEAK_FLOPS, compiled

BYTES_PER_SECOND = 2.7e12
WAIT_SECONDS = 30e-6
MATMUL_SHARE = 0.7  # of the peak, that cuBLAS is taken to reach
FLASH_SHARE = 0.35  # and a fused attention kernel, as FlashAttention-2 does (arXiv 2407.08608)


def decoding_figures(programs: Programs) -> dict[str, Any]:
    """Describes one pass in which every row is full."""
    work, temporary = _one_turn(programs.decoding)
    empty = functools.partial(
        programs.model.empty_cache, programs.rows * programs.tokens, programs.rows
    )
    mixers = (block.mixer for block in jax.eval_shape(empty))
    cache = jax.tree.leaves([own for own in mixers if isinstance(own, RowKV)])  # keys and values
    sizes = {x.size for x in cache}
    cache_bytes = sum(x.size * x.dtype.itemsize for x in cache)
    read = sum(own.times * count for own in work for x, count in own.reads if x.size in sizes)
    seconds = _seconds(work) + WAIT_SECONDS
    return _counts(work, programs.model.arch) | {
        "cache_reads": read / cache_bytes,
        "temporary_gb": temporary,
        "seconds": seconds,
        "tokens_per_second": programs.rows / seconds,
    }


def prefill_figures(programs: Programs) -> dict[str, Any]:
    """Describes one pass over the longest observation that is taken whole."""
    work, temporary = _one_turn(programs.prefill)
    return _counts(work, programs.model.arch) | {
        "temporary_gb": temporary,
        "seconds": _seconds(work) + WAIT_SECONDS,
    }


def update_figures(programs: Programs) -> dict[str, Any]:
    """Describes one micro-batch, which is one episode with one chunk of trained tokens."""
    work, temporary = _one_turn(programs.update)
    arch, tokens = programs.model.arch, programs.micro_batch_tokens
    trained = min(2 * programs.model.compute.tile, tokens)
    passes = 2 if arch.lora_rank else 3  # a frozen weight has no gradient
    attention = _attention_flops(arch, tokens)
    matmuls = 2 * (tokens * arch.matmul_weights + trained * arch.width * arch.vocab_size)
    needed = passes * matmuls + 3 * attention

    seconds = _seconds(work) + WAIT_SECONDS
    in_attention = _seconds(own for own in work if "/attend/" in own.name)
    # A fused kernel runs forwards twice, and its backward pass costs 2.5 times as much as one.
    fused = seconds - in_attention + 4.5 * attention / (FLASH_SHARE * PEAK_FLOPS)
    return _counts(work, arch) | {
        "temporary_gb": temporary,
        "seconds": seconds,
        "share_of_peak": needed / seconds / PEAK_FLOPS,
        "share_of_peak_if_fused": needed / fused / PEAK_FLOPS,
    }


def _one_turn(lowered: Any) -> tuple[list[Kernel], float]:
    """Returns the kernels of one turn of the program's main loop, and its temporaries in GB."""
    executable = compiled(lowered)
    program = Program(executable.as_text())
    work = list(kernels(program, main_loop(program)))
    return work, executable.memory_analysis().temp_size_in_bytes / 1e9


def _counts(work: Sequence[Kernel], arch: Architecture) -> dict[str, Any]:
    """A weight is copied if it is read other than to multiply or to send it, as in a cast."""
    stacks = jax.tree.leaves(weight_shapes(arch)["params"]["layers"])
    shapes = {x.shape[-2:] for x in stacks if x.ndim > 2}
    copied = sum(
        own.times * array.size * count / array.bytes
        for own in work
        for array, count in own.reads
        if array in own.stored
        and array.shape[-2:] in shapes
        and not (own.flops or own.is_collective)
    )
    return {
        "waits": 1 + sum(own.times for own in work if own.is_wait),  # with the loop's own
        "kernels": sum(own.times for own in work if not own.is_wait),
        "collectives": sum(own.times for own in work if own.is_collective),
        "weight_copies": copied / sum(x.size for x in stacks),
        "gb_moved": sum(own.times * own.bytes for own in work) / 1e9,
    }


def _seconds(work: Iterable[Kernel]) -> float:
    def once(own: Kernel) -> float:
        busy = max(own.bytes / BYTES_PER_SECOND, own.flops / (MATMUL_SHARE * PEAK_FLOPS))
        return busy + WAIT_SECONDS * own.is_wait

    return sum(own.times * once(own) for own in work)


def _attention_flops(arch: Architecture, tokens: int) -> float:
    """Counts those of one causal forward pass over a sequence."""
    specs = [block.mixer for block in arch.period if isinstance(block.mixer, AttentionSpec)]
    return arch.repeats * sum(2 * tokens**2 * spec.heads * spec.head_dim for spec in specs)
