"""Times turnax and TRL's GRPOTrainer in turn, each in a process of its own."""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from turnax.experiments.core.errors import UserError
from turnax.experiments.studies.benchmark import trl_step

# Rows in TRL's backward pass, around the best that a search found. Those for a GPU are guesses.
_MICRO_BATCHES = {
    "sop-135m": [1, 2],
    "chat-135m": [2, 4],
    "chat-moe": [4, 8],
    "tiny-1024": [128, 512, 1024],
    "sop-1.5b": [4, 8],
    "long-1.5b": [1, 2],
}


def measure_against_trl(name: str, micro_batches: Sequence[int], steps: int) -> dict[str, Any]:
    """TRL takes `steps` steps at each size of micro-batch, and its fastest counts."""
    if importlib.util.find_spec("trl") is None:
        raise UserError("--against-trl needs the trl extra: pip install 'turnax[trl]'")
    ours = _run("turnax.scripts.cli", "bench", name, "--json")
    # turnax picks bfloat16 only where the hardware has it. Elsewhere it slows TRL down too.
    settings = name, "--dtype", ours["precision"], "--steps", steps
    by_size = {
        size: _run(trl_step.__name__, *settings, "--micro-batch", size)
        for size in micro_batches or _MICRO_BATCHES[name]
    }
    size, theirs = min(by_size.items(), key=lambda item: item[1]["step_seconds"])
    return ours | {
        "trl_micro_batch": size,
        "trl_step_seconds": theirs["step_seconds"],
        "trl_peak_rss_gb": theirs["peak_rss_gb"],
        "speed_up": theirs["step_seconds"] / ours["step_seconds"],
    }


def _run(module: str, *arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # TRL would sample on one
    env = os.environ | {"CUDA_VISIBLE_DEVICES": gpu}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    return dict(json.loads(result.stdout))
