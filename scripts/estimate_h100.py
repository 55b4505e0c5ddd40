"""Compiles a 1.5B model's programs for an H100, and prints their counts and speed on paper.

    make h100-report

That installs the CUDA plug-in and sets its variables. No GPU is needed.
"""

import json
from typing import Any

import jax

from turnax.experiments.config.loading import load_config
from turnax.experiments.models.hf_config import read_architecture
from turnax.experiments.runs.folder import commit
from turnax.experiments.studies.benchmark.workloads import WORKLOADS
from turnax.experiments.studies.h100 import estimate
from turnax.experiments.studies.h100.programs import lower_programs

CONFIG = {
    "env": "game",
    "policy": "tiny",
    "algo": "grpo",
    "rl": {"tasks": 16, "group_size": 8},
    "rollout": {"max_tokens": 4096},
}


def figures() -> dict[str, Any]:
    settings = WORKLOADS["sop-1.5b"].llama | {"model_type": "qwen2"}
    programs = lower_programs(read_architecture(settings, "Qwen2.5-1.5B"), load_config(CONFIG))
    return {
        "commit": commit(),
        "jax": jax.__version__,
        "rows": programs.rows,
        "decoding": estimate.decoding_figures(programs),
        "prefill": estimate.prefill_figures(programs),
        "update": estimate.update_figures(programs),
    }


if __name__ == "__main__":
    print(json.dumps(figures(), indent=1))
