"""The `config.yaml` of a run folder, from any release and wherever the folder has moved."""

import functools
from pathlib import Path
from typing import Any

from turnax.experiments.config.paths import map_paths, relocated
from turnax.experiments.config.yaml_files import read_yaml
from turnax.experiments.core.files import read_versioned

FORMAT_VERSION = 3  # of a run folder
# Format 1 wrote these out. A command that leaves one unset is still the command of that run.
FORMAT_1_DEFAULTS = {"curriculum.hard_weight": 0.25}
_OLD_DEFAULT = "OPENAI_API_KEY"


def read_stored(run: Path) -> dict[str, Any]:
    version = read_versioned(run / "run.json", FORMAT_VERSION)["format_version"]
    layer = _relocated(read_yaml(run / "config.yaml"), run, "")
    endpoint = layer.get("endpoint")
    # Format 1 wrote its default out, which would now read as leave to send that key anywhere.
    if version == 1 and isinstance(endpoint, dict) and endpoint.get("key_variable") == _OLD_DEFAULT:
        del endpoint["key_variable"]
    return layer


def _relocated(layer: dict[str, Any], run: Path, start: str) -> dict[str, Any]:
    return {
        key: _relocated(value, run, f"{start}{key}.")
        if isinstance(value, dict)
        else map_paths(start + key, value, functools.partial(relocated, run=run))
        for key, value in layer.items()
    }
