"""The timings that `turnax selftest --full` adds. A CPU gets sizes that only show that they run."""

import dataclasses
import math
import tempfile
import time
from typing import Any

from turnax.experiments.core.devices import Devices
from turnax.experiments.core.errors import UserError
from turnax.experiments.studies.benchmark.measure import measure
from turnax.experiments.studies.benchmark.workloads import WORKLOADS, Workload
from turnax.experiments.studies.sweeps.running import sweep

_LARGE = WORKLOADS["long-1.5b"]
_SMALL = dataclasses.replace(WORKLOADS["tiny-1024"], tasks=2, compiled=False)


def large_workload(on_cpu: bool) -> Workload:
    return _SMALL if on_cpu else _LARGE


def long_episodes(devices: Devices) -> dict[str, Any]:
    """Times one step of a 1.5B model, on 128 episodes of 4,096 tokens."""
    workload = large_workload(devices[0].platform == "cpu")
    tasks = math.lcm(workload.tasks, len(devices))
    overrides = f"devices={len(devices)}", f"rl.tasks={tasks}"
    sizes = {"episodes": tasks * workload.group_size, "episode_tokens": workload.episode_tokens}
    return sizes | measure(workload, overrides, steps=1)


def mapped_sweep(devices: Devices) -> dict[str, Any]:
    """Times a sweep of 64 tiny runs on Sokoban as one program, with its compiling."""
    runs, steps, tasks = (2, 2, 2) if devices[0].platform == "cpu" else (64, 200, 16)
    design = {
        "extends": "sokoban-study",
        "env": {"name": "sokoban", "tasks": 40 * tasks},
        "devices": 1,
        "steps": steps,
        "sft": {"steps": 0},
        "rl": {"tasks": tasks, "minibatches": 1},
        "eval": {"tasks": 8 * tasks, "every": 0, "random": False},
        "seeds": runs,
    }
    started = time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="turnax-") as folder:
        errors = sweep(design, folder, workers=0, together=runs)
    seconds = time.perf_counter() - started
    if failures := [error for error in errors.values() if error]:
        raise UserError(f"{len(failures)} of {runs} runs failed: {failures[0]}")
    episodes = runs * steps * tasks * 8
    return {"runs": runs, "steps": steps, "episodes_per_second": episodes / seconds}
