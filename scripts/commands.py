"""What each command does. The library loads on first use, so that `--help` is quick."""

import argparse
import contextlib
import importlib
import json
import signal
import sys
from pathlib import Path
from typing import Any

from turnax import experiments
from turnax.envs.plain_json import plain


def run_train(args: argparse.Namespace) -> None:
    from turnax.experiments.core import buckets, hosts

    out = args.out or Path("runs", Path(args.config).stem)
    config = experiments.load_config(args.config, args.overrides)
    cluster = args.coordinator, args.hosts, args.host_index
    if args.distributed or any(value is not None for value in cluster):
        hosts.join(*cluster)
    else:  # only the first host would write to it, and hosts must compile alike
        keep_compilations()
    with hosts.exiting_on_failure(), contextlib.ExitStack() as stack:
        with hosts.failing_together():
            folder = stack.enter_context(buckets.local(out))
        rows = experiments.train(config, folder, accept_changes=args.accept_changes)
        if hosts.is_primary():
            _print_result(folder, rows)
            curve = "with its curve in learning_curve.png"
            print(f"The run is in {out}, {curve}. See `turnax report {out}`.")


def _print_result(out: Path, rows: list[dict[str, Any]]) -> None:
    from turnax.experiments.runs.alarms import AlarmMonitor
    from turnax.experiments.runs.folder import RunFolder
    from turnax.experiments.runs.formatting import headline, other_figures, skipped_note

    with contextlib.suppress(OSError):
        print((out / "episode.txt").read_text(encoding="utf-8"))
    evaluated = [row for row in rows if headline(row)]
    for row in [row for row in evaluated[:-1] if row["step"] == 0] + evaluated[-1:]:
        metrics = {name.removeprefix("eval/"): value for name, value in row.items()}
        success = _success(metrics, RunFolder(out).evaluated_on())
        print(f"{row['stage']} step {row['step']}: {success}")
    for sentence in other_figures(evaluated[-1], "eval/") if evaluated else ():
        print(sentence)
    if rows and rows[-1]["stage"] == "judge":
        figures = {k.removeprefix("judge/"): x for k, x in rows[-1].items() if "judge/" in k}
        shown = (f"{k.replace('_', ' ')} {x:.4g}" for k, x in figures.items() if x is not None)
        print(f"The judge, on held-out episodes: {', '.join(shown)}.")
    alarms = AlarmMonitor(rows).alarms.values()
    for alarm in sorted(alarms, key=lambda alarm: alarm.kind == "collapse"):
        if alarm.is_on or alarm.kind != "collapse":
            print(alarm)
    if note := skipped_note(rows):
        print(note)


def run_eval(args: argparse.Namespace) -> int:
    from turnax.experiments.evaluation.printing import checklist_lines, shadow_lines

    if args.shadow and (args.against or args.record):
        raise experiments.UserError(
            "--shadow plays no episodes, so it takes no --against or --record"
        )
    shared = {"policy": args.policy, "config": args.config}
    with contextlib.redirect_stdout(sys.stderr):  # an environment's prints would spoil the JSON
        if args.shadow:
            result = experiments.shadow(args.folder, args.shadow, args.overrides, **shared)
        else:
            shared |= {"against": args.against, "record": args.record}
            result = experiments.evaluate(args.folder, args.overrides, **shared)
    lines = shadow_lines if args.shadow else checklist_lines
    print(_as_json(result) if args.json else "\n".join(lines(result)))
    return 1 if result.get("gate") and not result["gate"]["passed"] else 0


def run_report(args: argparse.Namespace) -> None:
    print(f"The report is in {experiments.write_report(args.folder, args.out)}.")


def run_show(args: argparse.Namespace) -> None:
    from turnax.experiments.runs.showing import episode_lines

    saved = experiments.read_episodes(args.folder, args.step, args.stage)
    print(_as_json(saved) if args.json else "\n".join(episode_lines(saved, args.episodes)))


def run_status(args: argparse.Namespace) -> None:
    from turnax.experiments.studies.status import status_lines

    found = experiments.status(args.folder)
    print(_as_json(found) if args.json else "\n".join(status_lines(found)))


def run_sweep(args: argparse.Namespace) -> int:
    out = args.out or Path("runs", Path(args.file).stem)
    options = _options(args, "shard", "workers", "together", "accept_changes")
    errors = experiments.sweep(args.file, out, args.overrides, **options)
    failed = [name for name, error in errors.items() if error]
    points = sum(not name.startswith("tuning/") for name in errors)
    whose = "this shard's " * (args.shard[1] > 1)
    print(f"{len(errors) - len(failed)} of {whose}{points} points are finished, in {out}.")
    for name in failed:
        print(f"  {name} failed: {errors[name]}")
    print("The same command tries those again." if failed else f"See `turnax compare {out}`.")
    return 1 if failed else 0


def run_compare(args: argparse.Namespace) -> None:
    options = _options(
        args, "out", "metric", "heatmap", "difference", "omit", "each_seed", "columns"
    )
    for result in experiments.compare(args.folders, rename=dict(args.rename), **options):
        print(f"{result['text']}\nThe figures and tables are in {result['folder']}.")


def run_reproduce(args: argparse.Namespace) -> None:
    from turnax.experiments.studies.reproduction.running import describe, reproduce

    script = importlib.import_module(f"turnax.scripts.reproductions.{args.name.replace('-', '_')}")
    out = args.out or Path("runs", args.name + "-toy" * args.toy)
    seeds = args.seeds if args.seeds is not None else 2 if args.toy else script.SEEDS
    options = _options(args, "toy", "workers", "accept_changes")
    result = reproduce(script.study, out, args.overrides, seeds=seeds, **options)
    print(f"{describe(result)}\nThe figure and result.json are in {out}.")


def run_serve(args: argparse.Namespace) -> None:
    policy, overrides, record = args.policy, args.overrides, args.record or "runs/recordings"
    if args.upstream and "=" in (policy or ""):
        policy, overrides = None, [policy, *overrides]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that open episodes are kept
    options = _options(args, "upstream", "host", "port", "timeout")
    with experiments.serve(policy, overrides, record=record, **options) as server:
        print(f"Serving at {server.url}/v1, and recording to {record}.", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.wait()


def run_export(args: argparse.Namespace) -> None:
    experiments.export(args.folder, args.out, checkpoint=args.checkpoint, adapter=args.adapter)
    print(f"The {'adapter' if args.adapter else 'model'} is in {args.out}.")


def run_check_env(args: argparse.Namespace) -> int:
    options = _options(args, "spec", "calls", "tasks")
    with contextlib.redirect_stdout(sys.stderr):
        report = experiments.check_env(args.env, args.overrides, **options)
    if args.json:
        print(_as_json(report))
    else:
        print("{tasks} tasks, {eval_tasks} for evaluation, and {tools} tools.".format(**report))
        for name, own in report["baselines"].items():
            figures = "reward {reward:.3f} on {tasks} of those"
            if own["success"] is not None:
                figures = "success {success:6.1%} on {tasks} of those, reward {reward:.3f}"
            line = f"{name.replace('_', ' '):<12}{figures.format(**own)}  {own.get('message', '')}"
            print(f"  {line}".rstrip())
        notes = [f"note: {note}" for note in report["notes"]]
        print(*notes, *report["problems"] or ["No problems found."], sep="\n")
    return 1 if report["problems"] else 0


def run_check_data(args: argparse.Namespace) -> None:
    summary = experiments.check_data(args.file, row=args.row)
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
    rows = experiments.convert_data(args.file, args.out, pairs=args.pairs, calls=args.calls)
    print(f"Wrote {rows:,} rows to {args.out}.")


def run_collect(args: argparse.Namespace) -> None:
    config = experiments.load_config(args.config, args.overrides)
    rows = experiments.collect(config, args.out, pairs=args.pairs)
    print(f"Wrote {rows:,} rows to {args.out}.")


def run_memory(args: argparse.Namespace) -> None:
    from turnax.experiments.studies.memory import memory_lines

    config = experiments.load_config(args.config, args.overrides)
    with contextlib.redirect_stdout(sys.stderr):
        plan = experiments.plan_memory(config, device_gb=args.device_gb)
    print(_as_json(plan) if args.json else "\n".join(memory_lines(plan)))


def run_bench(args: argparse.Namespace) -> None:
    from turnax.experiments.studies.benchmark.choice import benchmark

    options = _options(args, "steps", "recorded", "trace", "against_trl")
    figures = benchmark(args.workload, args.overrides, **options)
    if args.json:
        print(_as_json(figures))
        return
    for name, value in figures.items():
        values = value if isinstance(value, list) else [value]
        shown = [f"{x:,.2f}" if isinstance(x, float) else str(x) for x in values if x is not None]
        if shown:
            print(f"{name.replace('_', ' '):<28}{', '.join(shown)}")


def run_selftest(args: argparse.Namespace) -> int:
    def show(check: dict[str, Any]) -> None:
        line = f"{'ok' if check['passed'] else 'FAILED':<8}{check['name']}: {check['detail']}"
        print(line, file=sys.stderr if args.json else sys.stdout, flush=True)

    out = args.out or ("selftest.json" if args.full else None)
    result = experiments.selftest(full=args.full, out=out, on_check=show)
    if args.json:
        print(_as_json(result))
    else:
        failed = sum(not check["passed"] for check in result["checks"])
        verdict = f"{failed} of {len(result['checks'])} checks FAILED" if failed else "All passed"
        print(f"{verdict} in {result['seconds']:.0f} s, on {', '.join(result['devices'])}.")
        if speed := result["speed"]:
            rate = f"{speed['tokens_per_second']:,.0f} tokens a second"
            print(f"Speed: {speed['step_seconds']:.2f} s a step of {speed['workload']}, or {rate}.")
        if out:
            print(f"All the figures are in {out}.")
    return 0 if result["passed"] else 1


def _options(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def _as_json(value: Any) -> str:
    return json.dumps(plain(value))


def keep_compilations() -> None:
    from turnax.experiments.core.compilation_cache import use_compilation_cache

    use_compilation_cache()


def _success(m: dict[str, Any], evaluated_on: str) -> str:
    from turnax.experiments.runs.formatting import evaluation_note, format_entry, headline_entries

    tasks = f" on {m['tasks']} {evaluated_on.removeprefix('held-out ')}{evaluation_note(m)}"
    if "return" in m:
        now, *gain = map(format_entry, headline_entries({f"eval/{k}": x for k, x in m.items()}))
        return f"return {now}{tasks}" + "".join(f", a change of {x} since step 0" for x in gain)
    text = f"success {m['success']:.1%} [{m['success_low']:.1%}, {m['success_high']:.1%}]{tasks}"
    if m.get("gain") is not None:
        gain, low, high = (100 * m[name] for name in ("gain", "gain_low", "gain_high"))
        text += f", a change of {gain:+.1f} [{low:+.1f}, {high:+.1f}] points since step 0"
    return text
