"""A run's `eval` folder: a JSON file for each policy and set of overrides that was evaluated."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

from turnax.experiments.core.files import read_versioned, write_json

FORMAT_VERSION = 1
DURING_TRAINING = "during-training"


def write(run: Path, result: dict[str, Any], name: str | None = None) -> Path:
    """An evaluation replaces only an earlier one of the same things."""
    if name is None:
        name = re.sub(r"[^\w.-]+", "_", result["policy"], flags=re.ASCII).strip("_.")[-60:]
        others = [other["policy"] for other in result["against"]]
        if result["overrides"] or others or name != result["policy"]:
            asked = json.dumps([result["policy"], others, result["overrides"]], sort_keys=True)
            name += f"-{zlib.crc32(asked.encode()):08x}"
    (run / "eval").mkdir(exist_ok=True)
    write_json(path := run / "eval" / f"{name}.json", result)
    return path


def paths(run: Path) -> list[Path]:
    return sorted((run / "eval").glob("*.json"), key=lambda path: path.stat().st_mtime_ns)


def read(path: Path) -> dict[str, Any]:
    return read_versioned(path, FORMAT_VERSION)
