"""Training, evaluation and data, from Python. What is exported here is public.

Names load on first use, so that reading a data file does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from turnax.experiments.comparison.compare import compare as compare
    from turnax.experiments.config.loading import load_config as load_config
    from turnax.experiments.config.schema import Config as Config
    from turnax.experiments.data.checking import check_data as check_data
    from turnax.experiments.data.checking import convert_data as convert_data
    from turnax.experiments.env_check.report import check_env as check_env
    from turnax.experiments.errors import UserError as UserError
    from turnax.experiments.harness.client import Rollout as Rollout
    from turnax.experiments.release.evaluate import evaluate as evaluate
    from turnax.experiments.release.shadow import shadow as shadow
    from turnax.experiments.report.page import write_report as write_report
    from turnax.experiments.runs.export import export as export
    from turnax.experiments.runs.metrics_log import read_metrics as read_metrics
    from turnax.experiments.self_test.running import selftest as selftest
    from turnax.experiments.serving.serve import serve as serve
    from turnax.experiments.sweeps.running import sweep as sweep
    from turnax.experiments.training.collect import collect as collect
    from turnax.experiments.training.loop import train as train

_HOMES = {
    "Config": "config.schema",
    "Rollout": "harness.client",
    "UserError": "errors",
    "check_data": "data.checking",
    "check_env": "env_check.report",
    "collect": "training.collect",
    "compare": "comparison.compare",
    "convert_data": "data.checking",
    "evaluate": "release.evaluate",
    "export": "runs.export",
    "load_config": "config.loading",
    "read_metrics": "runs.metrics_log",
    "selftest": "self_test.running",
    "serve": "serving.serve",
    "shadow": "release.shadow",
    "sweep": "sweeps.running",
    "train": "training.loop",
    "write_report": "report.page",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
