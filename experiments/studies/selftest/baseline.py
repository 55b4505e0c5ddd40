"""Times transformers' `generate` and its backward pass on a workload's shape, with PyTorch."""

import gc
import time
from collections.abc import Callable
from typing import Any

from turnax.experiments.studies.benchmark.workloads import Workload

_NEW_TOKENS = 32


def transformers_baseline(workload: Workload, on_gpu: bool) -> dict[str, Any]:
    """Decoding is timed at half an episode's length, less its prefill. The weights are random."""
    import torch

    figures = _measure(workload, "cuda" if on_gpu else "cpu")
    gc.collect()
    torch.cuda.empty_cache()
    return figures


def _measure(workload: Workload, device: str) -> dict[str, Any]:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    def seconds(work: Callable[[], Any]) -> float:
        """Runs it twice, and times the second. To read its result waits for the device."""
        work().item()
        started = time.perf_counter()
        work().item()
        return time.perf_counter() - started

    length, episodes = workload.episode_tokens, workload.tasks * workload.group_size
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    with torch.device(device):
        config = LlamaConfig(**workload.model, max_position_embeddings=length + _NEW_TOKENS)
        model = LlamaForCausalLM(config).to(dtype)
        tokens = torch.randint(workload.words, (episodes, length))
    prompts = tokens[:, : length // 2]

    def generate(count: int) -> Any:
        settings = {"do_sample": True, "top_k": 0, "min_new_tokens": count, "pad_token_id": 0}
        mask = torch.ones_like(prompts)
        return model.generate(prompts, attention_mask=mask, max_new_tokens=count, **settings).sum()

    def backward() -> Any:
        model(tokens[:1], labels=tokens[:1], use_cache=False).loss.backward()
        return model.lm_head.weight.grad.sum()

    decoding = seconds(lambda: generate(1 + _NEW_TOKENS)) - seconds(lambda: generate(1))
    return {
        "device": device,
        "decoded_tokens_per_second": episodes * _NEW_TOKENS / decoding,
        "update_tokens_per_second": length / seconds(backward),
    }
