"""Runs `turnax bench` and TRL's GRPOTrainer in turn, and prints the ratio.

Each side has a process of its own. TRL runs at every setting, and its fastest step counts. This
needs the `trl` extra.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
from typing import Any

from turnax.experiments.studies.benchmark.workloads import WORKLOADS

# Rows in TRL's backward pass, around the best that a search found.
MICRO_BATCHES = {"sop-135m": [1, 2], "chat-135m": [2, 4], "tiny-1024": [128, 512, 1024]}
MICRO_BATCHES["sop-1.5b"] = [4, 8]  # a guess, for a GPU


def run(module: str, *arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", f"turnax.scripts.{module}", *map(str, arguments)]
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # TRL would sample on one
    env = os.environ | {"CUDA_VISIBLE_DEVICES": gpu}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    print(*arguments, result.stdout.strip(), file=sys.stderr, flush=True)
    return dict(json.loads(result.stdout))


def compare(name: str, args: argparse.Namespace) -> str:
    ours = run("cli", "bench", name, "--json")
    # turnax picks bfloat16 only where the hardware has it. Elsewhere it slows TRL down too.
    dtypes, sizes = args.dtype or [ours["precision"]], args.micro_batch or MICRO_BATCHES[name]
    peers = {
        f"{dtype}, {size} rows": run(
            "trl_step", name, "--dtype", dtype, "--micro-batch", size, "--steps", args.steps
        )
        for dtype, size in itertools.product(dtypes, sizes)
    }
    setting, peer = min(peers.items(), key=lambda item: item[1]["step_seconds"])
    cells = [
        f"`{name}`",
        "{step_seconds:.3g} s ({rollout_seconds:.3g} + {update_seconds:.3g})".format(**ours),
        f"{peer['step_seconds']:.3g} s ({setting})",
        f"{peer['step_seconds'] / ours['step_seconds']:.1f}x",
        f"{ours['peak_rss_gb']:.1f} and {peer['peak_rss_gb']:.1f} GB",
        f"{ours['share_of_peak']:.0%} of {ours['matmul_peak_gflops']:.0f} GFLOP/s",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--dtype", nargs="+", choices=["float32", "bfloat16"], help="TRL's")
    parser.add_argument("--micro-batch", nargs="+", type=int, metavar="ROWS", help="TRL's")
    parser.add_argument("--steps", type=int, default=2, help="TRL's, at each setting")
    args = parser.parse_args()
    print("| Workload | turnax (rollout + update) | TRL | Ratio | Host memory | Of matmul peak |")
    print("|---|---|---|---|---|---|")
    for name in args.workloads:
        print(compare(name, args), flush=True)


if __name__ == "__main__":
    main()
