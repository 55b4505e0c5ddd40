"""`turnax selftest`: whether turnax computes the right things on this machine's devices."""

import importlib.util
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from turnax.envs.plain_json import plain
from turnax.experiments.core.devices import Devices, choose_devices
from turnax.experiments.core.errors import describe
from turnax.experiments.core.files import local_path, write_json, writing_to
from turnax.experiments.runs.folder import library_versions
from turnax.experiments.studies.benchmark.measure import measure
from turnax.experiments.studies.benchmark.workloads import WORKLOADS
from turnax.experiments.studies.selftest import checks
from turnax.experiments.studies.selftest.baseline import transformers_baseline
from turnax.experiments.studies.selftest.full import large_workload, long_episodes, mapped_sweep

FORMAT_VERSION = 1
Check = Callable[[Devices], Any]
Measure = Callable[[Devices], dict[str, Any]]
CHECKS: dict[str, Check] = {
    "attention": checks.attention,
    "sampler": checks.sampler,
    "gradient": checks.gradient,
    "resume": checks.resume,
}

_RECOMPILED = "seconds of compiling after step 1"

_log = logging.getLogger(__name__)


def selftest(
    *,
    full: bool = False,
    out: str | Path | None = None,
    on_check: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Runs every check, even after one has failed. docs/reference/devices.md has the result.

    It is written to `out` after each check, so a process that is killed leaves what it had.
    """
    started, devices = time.perf_counter(), choose_devices(None, cpu_default=2)
    timings: dict[str, Any] = {}

    def timed(name: str, measured: Measure) -> Check:
        def check(devices: Devices) -> list[checks.Error]:
            timings[name] = measured(devices)
            again = timings[name].get("recompile_seconds")
            return [] if again is None else [checks.Error(_RECOMPILED, again, 0)]

        return check

    measures = {"speed": _speed} | (_full_measures(devices) if full else {})
    planned = CHECKS | {name: timed(name, own) for name, own in measures.items()}
    results: list[dict[str, Any]] = []

    def so_far() -> dict[str, Any]:
        result = {
            "format_version": FORMAT_VERSION,
            "passed": len(results) == len(planned) and all(own["passed"] for own in results),
            "devices": [f"{device.platform}: {device.device_kind}" for device in devices],
            "versions": library_versions(),
            "checks": results,
            **{name: timings.get(name) for name in measures},
            "seconds": time.perf_counter() - started,
        }
        if out is not None:
            with writing_to(local_path(out)):
                write_json(local_path(out), result)
        return dict(plain(result))

    for name, check in planned.items():
        so_far()
        results.append(_run(name, check, devices))
        if on_check:
            on_check(results[-1])
    return so_far()


def _speed(devices: Devices) -> dict[str, Any]:
    name = "tiny-1024" if devices[0].platform == "cpu" else "sop-135m"
    tasks = math.lcm(WORKLOADS[name].tasks, len(devices))
    overrides = f"devices={len(devices)}", f"rl.tasks={tasks}"
    return {"workload": name, "tasks": tasks} | measure(WORKLOADS[name], overrides)


def _full_measures(devices: Devices) -> dict[str, Measure]:
    """The baseline comes last, in what memory JAX leaves, and only if PyTorch is installed."""
    measures: dict[str, Measure] = {"long_episodes": long_episodes, "mapped_sweep": mapped_sweep}
    platform = devices[0].platform
    if platform == "tpu" or importlib.util.find_spec("torch") is None:
        return measures
    workload = large_workload(on_cpu=platform == "cpu")
    return measures | {"transformers": lambda _: transformers_baseline(workload, platform == "gpu")}


def _run(name: str, check: Check, devices: Devices) -> dict[str, Any]:
    started, errors, crash = time.perf_counter(), list[checks.Error](), []
    try:
        errors.extend(check(devices))
    except Exception as error:  # each layer between here and the driver has its own kinds
        _log.debug("the check %s crashed", name, exc_info=error)
        crash = [describe(error)]
    figures = [f"{x.name} {x.value:.2g} (at most {x.limit:g})" for x in errors]
    return {
        "name": name,
        "passed": not crash and all(x.value <= x.limit for x in errors),
        "detail": "; ".join(figures + crash),
        "errors": [x._asdict() for x in errors],
        "seconds": time.perf_counter() - started,
    }
