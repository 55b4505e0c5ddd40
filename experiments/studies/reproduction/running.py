"""Runs a reproduction, and writes its figure and `result.json`."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from turnax.experiments.core.buckets import taking_urls
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.files import write_json
from turnax.experiments.core.statistics import ENOUGH_SEEDS
from turnax.experiments.runs import style
from turnax.experiments.runs.folder import commit
from turnax.experiments.studies.reproduction.experiment import TUNING_SEED, Experiment
from turnax.experiments.studies.reproduction.verdicts import Part, deciding
from turnax.experiments.studies.sweeps.folder import SweepFolder
from turnax.experiments.studies.sweeps.pool import open_pool

FORMAT_VERSION = 1


class Reproduction(NamedTuple):
    claim: str
    parts: list[Part]
    figure: Figure
    need_all: bool = True  # of the parts; else any one will do
    besides: Sequence[Part] = ()  # worth knowing, and no part of the verdict


@taking_urls("out")
def reproduce(
    study: Callable[[Experiment], Reproduction],
    out: str | Path,
    *,
    seeds: int | None = None,
    toy: bool = False,
    workers: int | None = None,
    accept_changes: bool = False,
) -> dict[str, Any]:
    """The folder is a sweep's, so the same call resumes, and more seeds add to it."""
    least = 2 if toy else ENOUGH_SEEDS
    if not least <= (count := least if seeds is None else seeds) <= TUNING_SEED:
        raise UserError(f"a reproduction takes {least} to {TUNING_SEED} seeds, not {seeds}")
    folder, started = SweepFolder(Path(out), accept_changes), time.perf_counter()
    folder.check_ours()
    with open_pool(workers, devices=1, all_tiny=True) as pool:
        experiment = Experiment(folder, pool, list(range(count)), toy)
        claim, parts, figure, need_all, besides = study(experiment)
    result = {
        "format_version": FORMAT_VERSION,
        **deciding(parts, need_all)._asdict(),
        "claim": claim,
    }
    del result["by_seed"]
    result |= {"parts": [part._asdict() for part in parts], "seeds": experiment.seeds, "toy": toy}
    result |= {"besides": [part._asdict() for part in besides]}
    result |= {
        "tuning": experiment.tuned,
        "commit": commit(),
        "seconds": time.perf_counter() - started,
    }
    style.save(figure, folder.path / "figure")
    write_json(folder.path / "result.json", result)
    return result


def describe(result: dict[str, Any]) -> str:
    lines = [result["claim"]]
    for part in result["parts"] + [
        p | {"claim": f"(Besides: {p['claim']})"} for p in result["besides"]
    ]:
        low, high = part["interval"]
        lines.append(f"  {part['verdict']:<9}{part['claim']}")
        lines.append(f"{'':<11}{part['measure']}: {part['measured']:.3g} [{low:.3g}, {high:.3g}]")
    caveat = " At toy size that means nothing." * result["toy"]
    lines.append(f"Verdict: {result['verdict']}, over {len(result['seeds'])} seeds.{caveat}")
    return "\n".join(lines)
