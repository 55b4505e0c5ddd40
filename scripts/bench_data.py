"""Time and memory for reading trajectory files of 10,000 and 100,000 rows."""

import argparse
import concurrent.futures
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

from turnax.experiments import check_data
from turnax.experiments.config.schema import TINY, PolicyConfig, SFTConfig
from turnax.experiments.data.examples import Dataset, read_examples
from turnax.experiments.models.model import tiny_model
from turnax.experiments.models.tiny import tiny_files


def write_file(path: Path, rows: int) -> None:
    """JSON Lines, or for `.json` one array on one line."""

    def row(i: int) -> str:
        function = {"name": "find_order", "arguments": json.dumps({"id": i})}
        messages = [
            {"role": "user", "content": f"Where is order {i}?"},
            {"role": "assistant", "content": None, "tool_calls": [{"function": function}]},
            {"role": "tool", "content": "배송 중"},
            {"role": "assistant", "content": "It is on its way."},
        ]
        return json.dumps({"messages": messages}, ensure_ascii=False)

    lines = map(row, range(rows))
    text = f"[{','.join(lines)}]" if path.suffix == ".json" else "\n".join(lines)
    path.write_text(text, encoding="utf-8")


def measure(job: str, path: Path) -> tuple[float, float]:
    """CPU seconds, and the MB by which the process's peak memory grew."""
    model = tiny_model(tiny_files(PolicyConfig(name=TINY), []))
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    if job == "check":
        check_data(path)
    else:
        Dataset(read_examples(str(path), model, SFTConfig(), pairs=False))
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return time.process_time() - started, grown / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    fresh = concurrent.futures.ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    )
    with fresh, tempfile.TemporaryDirectory() as folder:
        for job, suffix in [("check", ".jsonl"), ("check", ".json"), ("tokenise", ".jsonl")]:
            for rows in (10_000, 100_000):
                path = Path(folder, f"{rows}{suffix}")
                fresh.submit(write_file, path, rows).result()
                seconds, megabytes = fresh.submit(measure, job, path).result()
                print(f"{job:<9}{path.name:>13}{seconds:7.1f} s{megabytes:6.0f} MB", flush=True)


if __name__ == "__main__":
    main()
