"""The `turnax` command: its arguments, and how it ends."""

import argparse
import contextlib
import difflib
import io
import logging
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from turnax.experiments.core.errors import Terminated, UserError
from turnax.experiments.core.files import naming_disk_errors
from turnax.scripts import commands, reproductions

_SECONDS_TO_EXIT = 10.0
_COMPILING = "eval", "sweep", "reproduce", "serve", "collect"  # `train` decides for itself


def run() -> None:
    """The command. Python would wait at exit for a thread that hangs in a tool or a tracker."""
    status = main()
    sys.stdout.flush()
    last_resort = threading.Timer(_SECONDS_TO_EXIT, os._exit, [status])
    last_resort.daemon = True
    last_resort.start()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(sys.argv[1:] if argv is None else argv)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it asks for PyTorch
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may not be able to show all text
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="turnax: %(message)s")
    logging.getLogger("turnax").setLevel(logging.DEBUG if args.debug else logging.INFO)
    if args.compiles:
        commands.keep_compilations()
    try:
        with naming_disk_errors("the disk"), _refusing_exits():
            return int(args.run(args) or 0)
    except UserError as error:
        if args.debug:
            raise
        print(f"turnax: error: {error}", file=sys.stderr)
        return 2
    except Terminated as stop:
        print(f"turnax: {stop}", file=sys.stderr)
        return 143
    except KeyboardInterrupt:
        print("turnax: interrupted", file=sys.stderr)
        return 130


@contextlib.contextmanager
def _refusing_exits() -> Iterator[None]:
    """Only a user's code calls `sys.exit` in a command, and its status could read as success."""
    try:
        yield
    except SystemExit as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"{where.filename}, line {where.lineno}, called sys.exit({error.code!r})"
        ) from error


def _parsers() -> dict[str, argparse.ArgumentParser]:
    parsers = {}

    def command(name: str, run: Any, description: str) -> argparse.ArgumentParser:
        parser = parsers[name] = argparse.ArgumentParser(
            f"turnax {name}", description=description, allow_abbrev=False
        )
        parser.add_argument("--debug", action="store_true", help="show tracebacks")
        parser.set_defaults(run=run, compiles=name in _COMPILING)
        return parser

    overrides: dict[str, Any] = {"nargs": "*", "default": [], "metavar": "key=value"}
    checkpoint: dict[str, Any] = {
        "metavar": "NAME",
        "help": "best, or one such as rl-0 (default: the latest)",
    }
    accept: dict[str, Any] = {"action": "store_true", "help": "resume though your code has changed"}

    parser = command("train", commands.run_train, "Train. The same command again resumes.")
    parser.add_argument("config", metavar="PRESET|FILE.yaml")
    parser.add_argument("overrides", **overrides)
    parser.add_argument("--out", metavar="DIR|URL", help="default: runs/NAME")
    parser.add_argument("--accept-changes", **accept)
    group = parser.add_argument_group("several hosts, each given the same command")
    group.add_argument("--distributed", action="store_true", help="on Slurm or a TPU pod")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="elsewhere: host 0's address")
    group.add_argument("--hosts", type=int, metavar="N", help="elsewhere: how many there are")
    group.add_argument("--host-index", type=int, metavar="I", help="elsewhere: which one this is")

    parser = command(
        "eval", commands.run_eval, "Print a release checklist. It exits 1 if the gate fails."
    )
    parser.add_argument("folder", metavar="DIR", help="a run, or a preset or file for its env")
    parser.add_argument("overrides", **overrides)
    parser.add_argument(
        "--policy",
        "--checkpoint",
        metavar="NAME",
        help="a checkpoint such as rl-0, best, base, expert, another run, a model, or MODEL@URL "
        "(default: the latest checkpoint)",
    )
    parser.add_argument(
        "--against", action="append", default=[], metavar="NAME", help="a policy to compare with"
    )
    parser.add_argument("--config", metavar="FILE.yaml", help="overrides in a file, such as a gate")
    parser.add_argument("--record", metavar="FILE", help="write the held-out episodes there")
    parser.add_argument("--shadow", metavar="FILE", help="compare with recorded episodes instead")
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    parser = command("report", commands.run_report, "Write a run's report, as one HTML file.")
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--out", metavar="FILE", help="default: DIR/report.html")

    parser = command("show", commands.run_show, "Print the episodes that a run saved at a step.")
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--step", type=int, metavar="N", help="default: the last that has any")
    parser.add_argument("--stage", metavar="NAME", help="default: the last")
    parser.add_argument("--episodes", type=_count, default=4, metavar="N", help="default: 4")
    parser.add_argument("--json", action="store_true", help="print all, as one JSON object")

    workers: dict[str, Any] = {"type": int, "metavar": "N", "help": "processes; 0 for this one"}
    parser = command("sweep", commands.run_sweep, "Train a grid. It exits 1 if a point fails.")
    parser.add_argument("file", metavar="FILE.yaml")
    parser.add_argument("overrides", **overrides)
    parser.add_argument("--out", metavar="DIR|URL", help="default: runs/NAME")
    parser.add_argument(
        "--shard", type=_shard, default=(0, 1), metavar="I/N", help="one of N equal shares"
    )
    parser.add_argument("--workers", **workers)
    parser.add_argument(
        "--together", type=int, metavar="N", help="runs in one program. Default: 1 on a CPU"
    )
    parser.add_argument("--accept-changes", **accept)

    parser = command("status", commands.run_status, "Show a sweep's progress and results so far.")
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    parser = command("compare", commands.run_compare, "Draw and tabulate runs against each other.")
    parser.add_argument("folders", nargs="+", metavar="DIR|results.json")
    parser.add_argument(
        "--out", default="runs/comparison", metavar="DIR", help="default: %(default)s"
    )
    parser.add_argument(
        "--metric", metavar="NAME", help="default: eval/success, or else eval/return"
    )
    parser.add_argument("--heatmap", nargs=2, metavar="KEY", help="its rows and columns")
    parser.add_argument(
        "--difference", type=float, metavar="D", help="for the seeds needed. Default: 0.05"
    )
    repeated: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("--rename", nargs=2, metavar=("OLD", "NEW"), help="a method", **repeated)
    parser.add_argument("--omit", metavar="LABEL", help="a method to leave out", **repeated)
    parser.add_argument("--each-seed", action="store_true", help="draw every run's curve")
    parser.add_argument(
        "--columns", type=_names, default=(), metavar="A,B", help="those of summary.tex"
    )

    parser = command("reproduce", commands.run_reproduce, "Test a published claim at small scale.")
    parser.add_argument("name", choices=reproductions.NAMES)
    parser.add_argument("overrides", **overrides)
    parser.add_argument("--out", metavar="DIR|URL", help="default: runs/NAME")
    parser.add_argument("--seeds", type=int, metavar="N", help="at least 5. Default: 10 to 20")
    parser.add_argument("--toy", action="store_true", help="only show that it runs")
    parser.add_argument("--workers", **workers)
    parser.add_argument("--accept-changes", **accept)

    parser = command("serve", commands.run_serve, "Answer an agent's API calls, and record them.")
    parser.add_argument("policy", nargs="?", metavar="DIR|MODEL")
    parser.add_argument("overrides", **overrides)
    parser.add_argument("--upstream", metavar="URL", help="pass requests on to this API instead")
    parser.add_argument("--record", metavar="DIR", help="default: runs/recordings")
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs $TURNAX_KEY")
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="0 takes a free one")
    parser.add_argument(
        "--timeout", type=float, default=3600, metavar="SECONDS", help="for an episode's reward"
    )

    parser = command("export", commands.run_export, "Write a Hugging Face model folder.")
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("out", metavar="OUT")
    parser.add_argument("--checkpoint", **checkpoint)
    parser.add_argument(
        "--adapter", action="store_true", help="write only a LoRA run's PEFT adapter"
    )

    parser = command(
        "check-env", commands.run_check_env, "Check an environment. It exits 1 on a problem."
    )
    parser.add_argument("env", metavar="ENV|FILE.yaml")
    parser.add_argument("overrides", **overrides)
    parser.add_argument("--spec", metavar="FILE", help="production's tool schemas, as JSON")
    parser.add_argument("--calls", metavar="FILE", help="recorded production calls")
    parser.add_argument("--tasks", type=int, default=64, metavar="N", help="to play, of each split")
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    parser = command(
        "check-data", commands.run_check_data, "Summarise a trajectory or preference file."
    )
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--row", type=int, default=1, metavar="N", help="the row to show")
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    parser = command(
        "convert-data", commands.run_convert_data, "Rewrite such a file as OpenAI-style JSON Lines."
    )
    parser.add_argument("file", metavar="FILE|DIR", help="a file, or the server's recordings")
    parser.add_argument("out", metavar="OUT")
    parser.add_argument("--pairs", action="store_true", help="write recordings as preference pairs")
    parser.add_argument("--calls", action="store_true", help="write their tool calls, to replay")

    parser = command(
        "collect", commands.run_collect, "Write the episodes that a config's SFT stage would play."
    )
    parser.add_argument("config", metavar="PRESET|FILE.yaml")
    parser.add_argument("overrides", **overrides)
    parser.add_argument("--out", required=True, metavar="FILE")
    parser.add_argument("--pairs", action="store_true", help="write its preference stage's pairs")

    parser = command("memory", commands.run_memory, "Say what a run needs on each device.")
    parser.add_argument("config", metavar="PRESET|FILE.yaml")
    parser.add_argument("overrides", **overrides)
    parser.add_argument(
        "--device-gb", type=float, metavar="GB", help="plan for accelerators with this much memory"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    parser = command("bench", commands.run_bench, "Time a synthetic step, or a config's run.")
    parser.add_argument(
        "workload", metavar="sop-135m|chat-135m|tiny-1024|sop-1.5b|long-1.5b|FILE.yaml"
    )
    parser.add_argument("overrides", **overrides)
    parser.add_argument("--steps", type=int, metavar="N", help="after one to compile. Default: 2")
    parser.add_argument(
        "--against-trl",
        nargs="*",
        type=int,
        metavar="ROWS",
        help="time TRL, at these micro-batches",
    )
    parser.add_argument(
        "--recorded", action="store_true", help="time its rollouts, hosted and through the server"
    )
    parser.add_argument("--trace", type=Path, metavar="DIR", help="write JAX's profile there")
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    parser = command(
        "selftest", commands.run_selftest, "Check turnax on these devices. It exits 1 on a failure."
    )
    parser.add_argument("--full", action="store_true", help="also time a 1.5B model and a sweep")
    parser.add_argument("--out", metavar="FILE", help="default with --full: selftest.json")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parsers


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected 1 or more, and got {text!r}")
    return int(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise argparse.ArgumentTypeError(f"expected I/N, such as 0/4, and got {text!r}")
    return int(match[1]), int(match[2])


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    # Subparsers cannot mix flags with key=value arguments, so each command is its own parser.
    parsers = _parsers()
    if argv and argv[0] in parsers:
        return parsers[argv[0]].parse_intermixed_args(argv[1:])
    parser = argparse.ArgumentParser(
        "turnax",
        description="Train tool-using language agents over many turns.",
        epilog="commands:\n" + "\n".join(f"  {n:<14}{p.description}" for n, p in parsers.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", help="see `turnax COMMAND --help`")
    name = parser.parse_args(argv[:1]).command
    nearest = difflib.get_close_matches(name, parsers, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(parsers)}."
    return parser.error(f"unknown command {name!r}. {hint}")


if __name__ == "__main__":
    run()
