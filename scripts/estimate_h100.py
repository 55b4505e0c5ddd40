"""Compiles three models' programs for an H100, and prints their counts and speed on paper.

    make h100-report

That installs the CUDA plug-in and sets its variables. No GPU is needed.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax

from turnax.experiments.config.loading import load_config
from turnax.experiments.models.hf_config import read_architecture
from turnax.experiments.runs.folder import commit
from turnax.experiments.studies.benchmark.workloads import WORKLOADS
from turnax.experiments.studies.h100 import estimate
from turnax.experiments.studies.h100.programs import Programs, lower_programs

CONFIG = {
    "env": "game",
    "policy": "tiny",
    "algo": "grpo",
    "rl": {"tasks": 16, "group_size": 8},
    "rollout": {"max_tokens": 4096},
}
SHAPES = Path(__file__).parent / "reports" / "shapes"
# Two larger models, and how each is trained.
LARGER = {"Qwen3-30B-A3B": ["devices=8", "shard=true", "rl.tasks=64"], "Qwen3.5-9B": []}
LORA_RANK = 16  # of those two


def larger_programs(name: str, **changes: Any) -> Programs:
    """`changes` are to the model's config."""
    settings = json.loads((SHAPES / name / "config.json").read_bytes())
    arch = dataclasses.replace(read_architecture(settings | changes, name), lora_rank=LORA_RANK)
    return lower_programs(arch, load_config(CONFIG, LARGER[name]))


def figures() -> dict[str, Any]:
    settings = WORKLOADS["sop-1.5b"].model | {"model_type": "qwen2"}
    programs = lower_programs(read_architecture(settings, "Qwen2.5-1.5B"), load_config(CONFIG))
    return figures_of(programs)


def figures_of(programs: Programs) -> dict[str, Any]:
    return {
        "rows": programs.rows,
        "decoding": estimate.decoding_figures(programs),
        "prefill": estimate.prefill_figures(programs),
        "update": estimate.update_figures(programs),
    }


if __name__ == "__main__":
    about = {"commit": commit(), "jax": jax.__version__}
    larger = {name: figures_of(larger_programs(name)) for name in LARGER}
    print(json.dumps(about | figures() | {"larger": larger}, indent=1))
