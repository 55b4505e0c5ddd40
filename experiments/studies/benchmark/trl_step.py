"""Times TRL's GRPOTrainer on a workload at one setting, and prints JSON. It needs the `trl` extra.

Turns are sampled as TRL's own tool loop samples them: `generate` on the whole history.
"""

import argparse
import contextlib
import itertools
import json
import os
import sys
import tempfile
import time
from typing import Any

from turnax.experiments.core.memory import peak_rss_gb
from turnax.experiments.studies.benchmark.workloads import WORKLOADS, Workload


def time_trl(workload: Workload, dtype: str, micro_batch: int, steps: int) -> list[float]:
    """The seconds that each step took."""
    os.environ |= {"TRL_EXPERIMENTAL_SILENCE": "1", "HF_HUB_OFFLINE": "1"}
    import datasets
    import torch
    import transformers
    import trl

    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(**{"model_type": "llama"} | workload.model)
    model = transformers.AutoModelForCausalLM.from_config(settings)
    rows, times = workload.tasks * workload.group_size, []

    def mark(*_: Any, **__: Any) -> None:
        times.append(time.perf_counter())

    clock = transformers.TrainerCallback()
    clock.on_train_begin = clock.on_step_end = mark
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            max_steps=steps,
            num_generations=workload.group_size,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=rows // micro_batch,
            max_completion_length=workload.episode_tokens - workload.prompt,
            beta=0.0,
            bf16=dtype == "bfloat16",
            use_cpu=not torch.cuda.is_available(),
            gradient_checkpointing=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trl.GRPOTrainer(
            model,
            args=config,
            processing_class=_tokenizer(workload.model["vocab_size"]),
            train_dataset=datasets.Dataset.from_dict({"prompt": ["0"] * workload.tasks * steps}),
            reward_funcs=lambda completions, **_: torch.rand(len(completions)).tolist(),
            rollout_func=lambda _, trainer: _rollout(workload, trainer),
            callbacks=[clock],
        ).train()
    return [end - start for start, end in itertools.pairwise(times)]


def _rollout(workload: Workload, trainer: Any) -> dict[str, Any]:
    import torch

    model, rows = trainer.model, workload.tasks * workload.group_size

    def draw(distinct: int, length: int) -> Any:
        tokens = torch.randint(workload.model["vocab_size"], (distinct, length))
        return tokens.repeat_interleave(rows // distinct, 0).to(model.device)

    prompts = torch.hstack([draw(1, workload.system), draw(workload.tasks, workload.prompt)])
    tokens, mask = prompts, []
    for turn in range(workload.turns):
        if turn:
            tokens = torch.hstack([tokens, draw(rows, workload.reply)])
            mask += [0] * workload.reply
        with torch.no_grad(), trainer.accelerator.autocast():
            tokens = model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=workload.turn_tokens,
                do_sample=True,
                top_k=0,
                use_cache=True,
            )
        mask += [1] * workload.turn_tokens
    return {
        "prompt_ids": prompts.tolist(),
        "completion_ids": tokens[:, prompts.shape[1] :].tolist(),
        "logprobs": None,
        "env_mask": [mask] * rows,
    }


def _tokenizer(size: int) -> Any:
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({str(i): i for i in range(size)}, "0")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="0", pad_token="0"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--micro-batch", type=int, default=1, help="rows")
    parser.add_argument("--steps", type=int, default=2, help="the fastest one counts")
    args = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        seconds = time_trl(WORKLOADS[args.workload], args.dtype, args.micro_batch, args.steps)
    figures = {"step_seconds": min(seconds), "steps": seconds, "peak_rss_gb": peak_rss_gb()}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
