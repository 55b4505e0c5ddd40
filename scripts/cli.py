"""The `turnax` command. Commands import what they need, so that `--help` is quick."""

import argparse
import contextlib
import difflib
import io
import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(sys.argv[1:] if argv is None else argv)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it asks for PyTorch
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may not be able to show all text
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="turnax: %(message)s")
    logging.getLogger("turnax").setLevel(logging.DEBUG if args.debug else logging.INFO)
    from turnax.experiments import UserError

    try:
        return int(args.run(args) or 0)
    except UserError as error:
        if args.debug:
            raise
        print(f"turnax: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("turnax: interrupted", file=sys.stderr)
        return 130


def _train(args: argparse.Namespace) -> None:
    from turnax.experiments import hosts, load_config, train
    from turnax.experiments.analysis.alarms import Watch

    out = args.out or Path("runs", Path(args.config).stem)
    config, cluster = (
        load_config(args.config, args.overrides),
        (args.coordinator, args.hosts, args.host_index),
    )
    if args.distributed or any(value is not None for value in cluster):
        hosts.join(*cluster)
    else:  # only the first host would write to it, and hosts must compile alike
        _keep_compilations()
    with hosts.exiting_on_failure():
        rows = train(config, out)
    if not hosts.is_first():
        return
    with contextlib.suppress(OSError):
        print((out / "episode.txt").read_text(encoding="utf-8"))
    evaluated = [row for row in rows if "eval/success" in row]
    for row in [row for row in evaluated[:-1] if row["step"] == 0] + evaluated[-1:]:
        metrics = {name.removeprefix("eval/"): value for name, value in row.items()}
        print(f"{row['stage']} step {row['step']}: {_success(metrics)}")
    for alarm in Watch(rows).alarms.values():
        print(alarm)
    print(f"The run is in {out}, with its curve in learning_curve.png. See `turnax report {out}`.")


def _eval(args: argparse.Namespace) -> int:
    from turnax.experiments import UserError, evaluate, shadow
    from turnax.experiments.release.printing import checklist_lines, shadow_lines

    if args.shadow and (args.against or args.record):
        raise UserError("--shadow plays no episodes, so it takes no --against or --record")
    _keep_compilations()
    shared = {"policy": args.policy, "config": args.config}
    with contextlib.redirect_stdout(sys.stderr):  # an environment's prints would spoil the JSON
        if args.shadow:
            result = shadow(args.folder, args.shadow, args.overrides, **shared)
        else:
            result = evaluate(
                args.folder, args.overrides, against=args.against, record=args.record, **shared
            )
    lines = shadow_lines if args.shadow else checklist_lines
    print(json.dumps(result) if args.json else "\n".join(lines(result)))
    return 1 if result.get("gate") and not result["gate"]["passed"] else 0


def _report(args: argparse.Namespace) -> None:
    from turnax.experiments import write_report

    print(f"The report is in {write_report(args.folder, args.out)}.")


def _export(args: argparse.Namespace) -> None:
    from turnax.experiments import export

    export(args.folder, args.out, checkpoint=args.checkpoint)
    print(f"The model is in {args.out}.")


def _check_env(args: argparse.Namespace) -> int:
    from turnax.experiments import check_env

    with contextlib.redirect_stdout(sys.stderr):
        report = check_env(
            args.env, args.overrides, spec=args.spec, calls=args.calls, tasks=args.tasks
        )
    if args.json:
        print(json.dumps(report))
    else:
        print("{tasks} tasks, {eval_tasks} of them held out, and {tools} tools.".format(**report))
        for name, own in report["baselines"].items():
            reward = "not finite" if own["reward"] is None else f"{own['reward']:.3f}"
            figures = f"success {own['success']:6.1%} on {own['tasks']} held out, reward {reward}"
            print(f"  {name.replace('_', ' '):<12}{figures}  {own.get('message', '')}".rstrip())
        notes = [f"note: {note}" for note in report["notes"]]
        print(*notes, *report["problems"] or ["No problems found."], sep="\n")
    return 1 if report["problems"] else 0


def _check_data(args: argparse.Namespace) -> None:
    from turnax.experiments import check_data

    summary = check_data(args.file, row=args.row)
    if args.json:
        print(json.dumps(summary))
        return
    print(f"Row {args.row}, with + before the text that is trained:\n\n{summary.pop('example')}\n")
    shapes = ", ".join(f"{name} ({rows:,} rows)" for name, rows in summary.pop("shapes").items())
    print(f"{'shape':<28}{shapes}")
    for name, count in summary.items():
        print(f"{name.replace('_', ' '):<28}{count:,}")


def _convert_data(args: argparse.Namespace) -> None:
    from turnax.experiments import convert_data

    print(f"Wrote {convert_data(args.file, args.out):,} rows to {args.out}.")


def _collect(args: argparse.Namespace) -> None:
    from turnax.experiments import collect, load_config

    _keep_compilations()
    rows = collect(load_config(args.config, args.overrides), args.out, pairs=args.pairs)
    print(f"Wrote {rows:,} rows to {args.out}.")


def _bench(args: argparse.Namespace) -> None:
    from turnax.experiments.benchmark.measure import measure
    from turnax.experiments.benchmark.workloads import find_workload

    figures = measure(find_workload(args.workload), args.overrides, args.steps, args.trace)
    if args.json:
        print(json.dumps(figures))
        return
    for name, value in figures.items():
        values = value if isinstance(value, list) else [value]
        shown = [f"{x:,.2f}" if isinstance(x, float) else str(x) for x in values if x is not None]
        if shown:
            print(f"{name.replace('_', ' '):<28}{', '.join(shown)}")


def _keep_compilations() -> None:
    from turnax.experiments.compilation_cache import use_compilation_cache

    use_compilation_cache()


def _success(m: dict[str, Any]) -> str:
    text = f"success {m['success']:.1%} [{m['success_low']:.1%}, {m['success_high']:.1%}]"
    text += f" on {m['tasks']} tasks"
    if m.get("gain") is not None:
        gain, low, high = (100 * m[name] for name in ("gain", "gain_low", "gain_high"))
        text += f", a change of {gain:+.1f} [{low:+.1f}, {high:+.1f}] points since step 0"
    return text


def _commands() -> dict[str, argparse.ArgumentParser]:
    commands = {}

    def command(name: str, run: Any, description: str) -> argparse.ArgumentParser:
        parser = commands[name] = argparse.ArgumentParser(
            f"turnax {name}", description=description, allow_abbrev=False
        )
        parser.add_argument("--debug", action="store_true", help="show tracebacks")
        parser.set_defaults(run=run)
        return parser

    overrides: dict[str, Any] = {"nargs": "*", "default": [], "metavar": "key=value"}
    checkpoint: dict[str, Any] = {"metavar": "NAME", "help": "such as rl-0 (default: the latest)"}

    parser = command("train", _train, "Train. The same command again resumes.")
    parser.add_argument("config", metavar="PRESET|FILE.yaml")
    parser.add_argument("overrides", **overrides)
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/NAME")
    group = parser.add_argument_group("several hosts, each given the same command")
    group.add_argument("--distributed", action="store_true", help="on Slurm or a TPU pod")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="elsewhere: host 0's address")
    group.add_argument("--hosts", type=int, metavar="N", help="elsewhere: how many there are")
    group.add_argument("--host-index", type=int, metavar="I", help="elsewhere: which one this is")

    parser = command("eval", _eval, "Print a release checklist. It exits 1 if the gate fails.")
    parser.add_argument("folder", metavar="DIR", help="a run, or a preset or file for its env")
    parser.add_argument("overrides", **overrides)
    parser.add_argument(
        "--policy",
        "--checkpoint",
        metavar="NAME",
        help="a checkpoint such as rl-0, base, expert, another run, a model, or MODEL@URL "
        "(default: the latest checkpoint)",
    )
    parser.add_argument(
        "--against", action="append", default=[], metavar="NAME", help="a policy to compare with"
    )
    parser.add_argument("--config", metavar="FILE.yaml", help="overrides in a file, such as a gate")
    parser.add_argument("--record", metavar="FILE", help="write the held-out episodes there")
    parser.add_argument("--shadow", metavar="FILE", help="compare with recorded episodes instead")
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    parser = command("report", _report, "Write a run's report, as one HTML file.")
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--out", metavar="FILE", help="default: DIR/report.html")

    parser = command("export", _export, "Write a Hugging Face model folder.")
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("out", metavar="OUT")
    parser.add_argument("--checkpoint", **checkpoint)

    parser = command("check-env", _check_env, "Check an environment. It exits 1 on a problem.")
    parser.add_argument("env", metavar="ENV|FILE.yaml")
    parser.add_argument("overrides", **overrides)
    parser.add_argument("--spec", metavar="FILE", help="production's tool schemas, as JSON")
    parser.add_argument("--calls", metavar="FILE", help="recorded production calls")
    parser.add_argument("--tasks", type=int, default=64, metavar="N", help="to play, of each split")
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    parser = command("check-data", _check_data, "Summarise a trajectory or preference file.")
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--row", type=int, default=1, metavar="N", help="the row to show")
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    parser = command(
        "convert-data", _convert_data, "Rewrite such a file as OpenAI-style JSON Lines."
    )
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("out", metavar="OUT")

    parser = command(
        "collect", _collect, "Write the episodes that a config's SFT stage would play."
    )
    parser.add_argument("config", metavar="PRESET|FILE.yaml")
    parser.add_argument("overrides", **overrides)
    parser.add_argument("--out", required=True, metavar="FILE")
    parser.add_argument("--pairs", action="store_true", help="write its preference stage's pairs")

    parser = command("bench", _bench, "Time a training step on a synthetic workload.")
    parser.add_argument("workload", metavar="sop-135m|chat-135m|tiny-1024")
    parser.add_argument("overrides", **overrides)
    parser.add_argument("--steps", type=int, default=2, metavar="N", help="after one to compile")
    parser.add_argument("--trace", type=Path, metavar="DIR", help="write JAX's profile there")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return commands


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    # Subparsers cannot mix flags with key=value arguments, so each command is its own parser.
    commands = _commands()
    if argv and argv[0] in commands:
        return commands[argv[0]].parse_intermixed_args(argv[1:])
    parser = argparse.ArgumentParser(
        "turnax",
        description="Train tool-using language agents over many turns.",
        epilog="commands:\n" + "\n".join(f"  {n:<14}{p.description}" for n, p in commands.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", help="see `turnax COMMAND --help`")
    name = parser.parse_args(argv[:1]).command
    nearest = difflib.get_close_matches(name, commands, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(commands)}."
    return parser.error(f"unknown command {name!r}. {hint}")


if __name__ == "__main__":
    sys.exit(main())
