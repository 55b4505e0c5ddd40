"""Trains presets on several seeds, and prints each one's evaluation before and after as a table."""

import argparse
from pathlib import Path

from turnax.experiments import load_config, train
from turnax.experiments.runs.metrics_log import Row

_COLUMNS = "Preset", "Seed", "Success", "Gain, points", "Exposed moves", "Valid calls"


def table_row(preset: str, seed: int, rows: list[Row]) -> list[str]:
    before, *_, after = (row for row in rows if "eval/success" in row)

    def change(name: str, form: str) -> str:
        values = (row.get(f"eval/{name}") for row in (before, after))
        return " → ".join(format(value, form) for value in values if value is not None)

    gain, low, high = (100 * after[f"eval/gain{end}"] for end in ("", "_low", "_high"))
    return [
        preset,
        str(seed),
        change("success", ".1%"),
        f"{gain:+.1f} [{low:+.1f}, {high:+.1f}]",
        change("metrics/exposed_moves", ".2f"),
        change("metrics/valid_calls", ".0%"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value")
    parser.add_argument("--out", type=Path, default=Path("runs/presets"))
    args = parser.parse_args()
    print("|", " | ".join(_COLUMNS), "|\n" + "|---" * len(_COLUMNS) + "|")
    for preset in args.presets:
        for seed in args.seeds:
            config = load_config(preset, [*args.set, f"seed={seed}"])
            rows = train(config, args.out / f"{Path(preset).stem}-{seed}", progress=False)
            print("|", " | ".join(table_row(preset, seed, rows)), "|", flush=True)


if __name__ == "__main__":
    main()
