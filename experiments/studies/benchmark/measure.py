"""Times the RL step of `turnax train` on a workload."""

import contextlib
import statistics
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.matmul import matmul
from turnax.algos.update import TrainState
from turnax.experiments.core.devices import Devices, peak_gb
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.files import local_path
from turnax.experiments.core.memory import peak_rss_gb
from turnax.experiments.core.placement import place
from turnax.experiments.models.memory import check_fits
from turnax.experiments.studies.benchmark.synthetic import random_weights, synthetic_trainer
from turnax.experiments.studies.benchmark.workloads import Workload


def measure(
    workload: Workload, overrides: Iterable[str] = (), steps: int = 2, trace: Path | None = None
) -> dict[str, Any]:
    """Runs a step to compile, and then `steps` more. Times are medians over those."""
    if steps < 1:
        raise UserError(f"a benchmark needs at least 1 step, not {steps}")
    with contextlib.ExitStack() as stack:
        trainer = stack.enter_context(synthetic_trainer(workload, list(overrides)))
        config, devices, model = trainer.config, trainer.player.devices, trainer.player.model
        arch = model.arch
        check_fits(arch, config, devices)
        weights = place(random_weights(model), devices, config.shard)
        state = trainer.first_state(TrainState(weights, {}, trainer.optimizer.init(weights)), None)
        del weights
        rows = []
        for step in range(1, steps + 2):
            if trace and step == 2:
                stack.enter_context(jax.profiler.trace(local_path(trace)))
            started = time.perf_counter()
            with compile_times() as compiled:
                state, (metrics,) = trainer.steps(state)
                jax.block_until_ready(state.train)
            rows.append(metrics | {"time/step": time.perf_counter() - started})
            rows[-1]["compile"] = sum(compiled)

    def median(name: str) -> float:
        return statistics.median(float(row[name] or 0) for row in rows[1:])

    seconds, memory_used = median("time/step"), peak_rss_gb()
    episodes = config.rl.tasks * config.rl.group_size
    peak, flops = (
        matmul_peak(model.compute.dtype, devices),
        needed_flops(workload, arch, config.rl.tasks),
    )
    sampled, tokens = (
        episodes * median("rollout/tokens/mean"),
        episodes * (workload.system + workload.episode_tokens),
    )
    rollout, update = median("time/rollout"), median("time/update")
    return {
        "step_seconds": seconds,
        "rollout_seconds": rollout,
        "update_seconds": update,
        "steps": [row["time/step"] for row in rows[1:]],
        "compile_seconds": rows[0]["compile"],
        "recompile_seconds": sum(row["compile"] or 0 for row in rows[1:]),
        "sampled_tokens_per_second": sampled / seconds,
        "tokens_per_second": tokens / seconds,
        "rollout_tokens_per_second": sampled / rollout,
        "update_tokens_per_second": tokens / update,
        "peak_rss_gb": memory_used,
        "peak_device_gb": peak_gb(devices),
        "matmul_peak_gflops": peak / 1e9,
        "share_of_peak": flops / seconds / peak,
        "rollout_share_of_peak": flops / 4 / rollout / peak,
        "update_share_of_peak": flops * 3 / 4 / update / peak,
        "precision": model.compute.dtype,
        "attention": model.compute.tree_attention or "pooled",
        "devices": [device.device_kind for device in devices],
    }


def needed_flops(workload: Workload, arch: Architecture, tasks: int) -> float:
    """In matmuls, if shared tokens are computed once and nothing is computed again.

    That is four forward passes: the rollout's, the update's, and two for the backward pass.
    """
    episodes = tasks * workload.group_size
    ends = np.append(0, workload.system + np.array([0, workload.prompt, workload.episode_tokens]))
    copies = np.array([1, tasks, episodes], float)
    tokens, keys_read = copies @ np.diff(ends), copies @ np.diff(ends * (ends + 1) / 2)
    attention = arch.layers * keys_read * 2 * arch.width  # a workload's heads fill its width
    head = episodes * workload.turns * workload.turn_tokens * arch.width * arch.vocab_size
    return float(4 * 2 * (tokens * arch.matmul_weights + attention + head))


def matmul_peak(dtype: str, devices: Devices) -> float:
    """The best rate of a large square product, in operations a second over all the devices."""
    on_cpu = devices[0].platform == "cpu"  # where one virtual device can use every core
    size = 2048 if on_cpu else 8192
    a = jax.device_put(np.random.default_rng(0).random((size, size)).astype(dtype), devices[0])
    square, best = jax.jit(lambda a: matmul("ij,jk->ik", a, a, dtype)), np.inf
    for _ in range(12):
        started = time.perf_counter()
        square(a).block_until_ready()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best * (1 if on_cpu else len(devices))


@contextlib.contextmanager
def compile_times() -> Iterator[list[float]]:
    """Collects the seconds of each lowering and each compilation."""
    times: list[float] = []

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            times.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield times
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
