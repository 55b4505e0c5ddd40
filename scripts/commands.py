"""What each command does. They import what they need, so that `--help` is quick."""

import argparse
import contextlib
import importlib
import json
import signal
import sys
from pathlib import Path
from typing import Any


def run_train(args: argparse.Namespace) -> None:
    from turnax.experiments import hosts, load_config, train
    from turnax.experiments.analysis.alarms import Watch
    from turnax.experiments.files import local_path
    from turnax.experiments.runs.folder import RunFolder

    out = local_path(args.out or Path("runs", Path(args.config).stem))
    config, cluster = (
        load_config(args.config, args.overrides),
        (args.coordinator, args.hosts, args.host_index),
    )
    if args.distributed or any(value is not None for value in cluster):
        hosts.join(*cluster)
    else:  # only the first host would write to it, and hosts must compile alike
        _keep_compilations()
    with hosts.exiting_on_failure():
        rows = train(config, out, accept_changes=args.accept_changes)
    if not hosts.is_first():
        return
    with contextlib.suppress(OSError):
        print((out / "episode.txt").read_text(encoding="utf-8"))
    evaluated = [row for row in rows if "eval/success" in row]
    for row in [row for row in evaluated[:-1] if row["step"] == 0] + evaluated[-1:]:
        metrics = {name.removeprefix("eval/"): value for name, value in row.items()}
        print(
            f"{row['stage']} step {row['step']}: {_success(metrics, RunFolder(out).evaluated_on())}"
        )
    if rows and rows[-1]["stage"] == "judge":
        figures = {k.removeprefix("judge/"): x for k, x in rows[-1].items() if "judge/" in k}
        shown = (f"{k.replace('_', ' ')} {x:.4g}" for k, x in figures.items() if x is not None)
        print(f"The judge, on held-out episodes: {', '.join(shown)}.")
    for alarm in sorted(Watch(rows).alarms.values(), key=lambda alarm: alarm.kind == "collapse"):
        if alarm.is_on or alarm.kind != "collapse":
            print(alarm)
    print(f"The run is in {out}, with its curve in learning_curve.png. See `turnax report {out}`.")


def run_eval(args: argparse.Namespace) -> int:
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
    print(_as_json(result) if args.json else "\n".join(lines(result)))
    return 1 if result.get("gate") and not result["gate"]["passed"] else 0


def run_report(args: argparse.Namespace) -> None:
    from turnax.experiments import write_report

    print(f"The report is in {write_report(args.folder, args.out)}.")


def run_sweep(args: argparse.Namespace) -> int:
    from turnax.experiments import sweep

    out = args.out or Path("runs", Path(args.file).stem)
    _keep_compilations()
    options = {key: getattr(args, key) for key in ("shard", "workers", "accept_changes")}
    errors = sweep(args.file, out, args.overrides, **options)
    failed = [name for name, error in errors.items() if error]
    print(f"{len(errors) - len(failed)} of {len(errors)} points are finished, in {out}.")
    for name in failed:
        print(f"  {name} failed: {errors[name]}")
    print("The same command tries those again." if failed else f"See `turnax compare {out}`.")
    return 1 if failed else 0


def run_compare(args: argparse.Namespace) -> None:
    from turnax.experiments import compare

    for result in compare(args.folders, args.out, metric=args.metric, heatmap=args.heatmap):
        print(f"{result['text']}\nThe figures and tables are in {result['folder']}.")


def run_reproduce(args: argparse.Namespace) -> None:
    from turnax.experiments.reproduction.running import describe, reproduce

    script = importlib.import_module(f"turnax.scripts.reproductions.{args.name.replace('-', '_')}")
    out = args.out or Path("runs", args.name + "-toy" * args.toy)
    _keep_compilations()
    options = {key: getattr(args, key) for key in ("seeds", "toy", "workers", "accept_changes")}
    result = reproduce(script.study, out, **options)
    print(f"{describe(result)}\nThe figure and result.json are in {out}.")


def run_serve(args: argparse.Namespace) -> None:
    from turnax.experiments import serve

    policy, overrides, record = args.policy, args.overrides, args.record or "runs/recordings"
    if args.upstream and "=" in (policy or ""):
        policy, overrides = None, [policy, *overrides]
    _keep_compilations()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that open episodes are kept
    options = {key: getattr(args, key) for key in ("upstream", "host", "port", "timeout")}
    with serve(policy, overrides, record=record, **options) as server:
        print(f"Serving at {server.url}/v1, and recording to {record}.", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.wait()


def run_export(args: argparse.Namespace) -> None:
    from turnax.experiments import export

    export(args.folder, args.out, checkpoint=args.checkpoint)
    print(f"The model is in {args.out}.")


def run_check_env(args: argparse.Namespace) -> int:
    from turnax.experiments import check_env

    with contextlib.redirect_stdout(sys.stderr):
        report = check_env(
            args.env, args.overrides, spec=args.spec, calls=args.calls, tasks=args.tasks
        )
    if args.json:
        print(_as_json(report))
    else:
        print("{tasks} tasks, {eval_tasks} of them held out, and {tools} tools.".format(**report))
        for name, own in report["baselines"].items():
            reward = "not finite" if own["reward"] is None else f"{own['reward']:.3f}"
            figures = f"success {own['success']:6.1%} on {own['tasks']} held out, reward {reward}"
            print(f"  {name.replace('_', ' '):<12}{figures}  {own.get('message', '')}".rstrip())
        notes = [f"note: {note}" for note in report["notes"]]
        print(*notes, *report["problems"] or ["No problems found."], sep="\n")
    return 1 if report["problems"] else 0


def run_check_data(args: argparse.Namespace) -> None:
    from turnax.experiments import check_data

    summary = check_data(args.file, row=args.row)
    if args.json:
        print(_as_json(summary))
        return
    print(f"Row {args.row}, with + before the text that is trained:\n\n{summary.pop('example')}\n")
    shapes = ", ".join(f"{name} ({rows:,} rows)" for name, rows in summary.pop("shapes").items())
    print(f"{'shape':<28}{shapes}")
    unused = summary.pop("unused_keys")
    for name, count in summary.items():
        print(f"{name.replace('_', ' '):<28}{count:,}")
    for key, rows in unused.items():
        print(f"{'unused key':<28}{key!r} ({rows:,} rows)")


def run_convert_data(args: argparse.Namespace) -> None:
    from turnax.experiments import convert_data

    rows = convert_data(args.file, args.out, pairs=args.pairs, calls=args.calls)
    print(f"Wrote {rows:,} rows to {args.out}.")


def run_collect(args: argparse.Namespace) -> None:
    from turnax.experiments import collect, load_config

    _keep_compilations()
    rows = collect(load_config(args.config, args.overrides), args.out, pairs=args.pairs)
    print(f"Wrote {rows:,} rows to {args.out}.")


def run_bench(args: argparse.Namespace) -> None:
    from turnax.experiments.benchmark.measure import measure
    from turnax.experiments.benchmark.recorded import measure_recorded
    from turnax.experiments.benchmark.workloads import find_workload

    timed = measure_recorded if args.recorded else measure
    figures = timed(find_workload(args.workload), args.overrides, args.steps, args.trace)
    if args.json:
        print(_as_json(figures))
        return
    for name, value in figures.items():
        values = value if isinstance(value, list) else [value]
        shown = [f"{x:,.2f}" if isinstance(x, float) else str(x) for x in values if x is not None]
        if shown:
            print(f"{name.replace('_', ' '):<28}{', '.join(shown)}")


def run_selftest(args: argparse.Namespace) -> int:
    from turnax.experiments import selftest

    def show(check: dict[str, Any]) -> None:
        line = f"{'ok' if check['passed'] else 'FAILED':<8}{check['name']}: {check['detail']}"
        print(line, file=sys.stderr if args.json else sys.stdout, flush=True)

    result = selftest(on_check=show)
    if args.json:
        print(_as_json(result))
    else:
        failed = sum(not check["passed"] for check in result["checks"])
        verdict = f"{failed} of {len(result['checks'])} checks FAILED" if failed else "All passed"
        print(f"{verdict} in {result['seconds']:.0f} s, on {', '.join(result['devices'])}.")
        if speed := result["speed"]:
            rate = f"{speed['tokens_per_second']:,.0f} tokens a second"
            print(f"Speed: {speed['step_seconds']:.2f} s a step of {speed['workload']}, or {rate}.")
    return 0 if result["passed"] else 1


def _as_json(value: Any) -> str:
    from turnax.experiments.files import finite

    return json.dumps(finite(value))


def _keep_compilations() -> None:
    from turnax.experiments.compilation_cache import use_compilation_cache

    use_compilation_cache()


def _success(m: dict[str, Any], evaluated_on: str) -> str:
    from turnax.experiments.evaluation.held_out import lost_note

    text = f"success {m['success']:.1%} [{m['success_low']:.1%}, {m['success_high']:.1%}]"
    text += f" on {m['tasks']} {evaluated_on.removeprefix('held-out ')}{lost_note(m)}"
    if m.get("gain") is not None:
        gain, low, high = (100 * m[name] for name in ("gain", "gain_low", "gain_high"))
        text += f", a change of {gain:+.1f} [{low:+.1f}, {high:+.1f}] points since step 0"
    return text
