"""`turnax check-env`: everything that can be known about an environment before training on it."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from turnax.envs import Faults, ToolEnv
from turnax.envs.kit.tools import read_schema
from turnax.experiments.config.loading import load_env_config
from turnax.experiments.env_check import production
from turnax.experiments.env_check.leaks import find_leaks
from turnax.experiments.env_check.playing import Place
from turnax.experiments.env_check.repeatability import unrepeatable
from turnax.experiments.env_check.study import run_study
from turnax.experiments.errors import UserError
from turnax.experiments.evaluation.held_out import spread
from turnax.experiments.rollout.environments import TaskEnv, TextEnv, open_environment
from turnax.experiments.sop_bench.domain import TABLE
from turnax.experiments.sop_bench.env import SopBench

_REPEATED = 6  # tasks


def check_env(
    env: str | Path,
    overrides: Iterable[str] = (),
    *,
    spec: str | Path | None = None,
    calls: str | Path | None = None,
    tasks: int = 64,
) -> dict[str, Any]:
    """Plays up to `tasks` tasks of each split. docs/check-env.md describes the result."""
    if tasks < 1:
        raise UserError(f"at least 1 task must be played, not {tasks}")
    source = open_environment(load_env_config(env, overrides))
    schemas = None if spec is None else production.read_spec(Path(spec))
    recorded = None if calls is None else production.read_calls(Path(calls), source)
    sizes = {f"{split}_tasks": source.num_tasks(split) for split in source.task_ids}
    report = {"tasks": sum(sizes.values()), **sizes, "tools": len(source.tools)}
    if problems := list(_invalid_schemas(source)):
        return report | {"baselines": {}, "notes": [], "problems": problems}

    places = [
        Place(split, i)
        for split, ids in source.task_ids.items()
        for i in spread(len(ids), tasks).tolist()
    ]
    with source.make() as calm, source.make() as first, source.make() as second:
        inner = calm.unwrapped
        if isinstance(inner, ToolEnv):
            inner.faults = Faults()
        if isinstance(inner, SopBench) and (missing := inner.domain.unimplemented):
            problems.append(f"tool: tools.py does not implement {', '.join(missing)}")
        study = run_study(source, calm, places)
        if isinstance(inner, ToolEnv):
            reads = [name for name, tool in inner.toolbox.items() if tool.effect == "read"]
            if empty := [name for name in reads if study.results_of(name) == {"null"}]:
                problems.append(f"tool: nothing ever came back from {', '.join(empty)}")
        problems += [*study.problems(), *find_leaks(source, calm, study)]
        problems += unrepeatable(source, (first, second), study.scripts(_REPEATED))
        if schemas is not None:
            problems += production.schema_differences(source, schemas)
        if recorded is not None:
            problems += production.behaviour_differences(source, calm, recorded)
        notes = list(_notes(source, calm))
    return report | {"baselines": study.baselines(), "notes": notes, "problems": problems}


def _invalid_schemas(source: TaskEnv) -> Iterator[str]:
    for tool in source.tools:
        try:
            read_schema(tool)
        except ValueError as error:
            yield f"schema: {error}"


def _notes(source: TaskEnv, env: TextEnv) -> Iterator[str]:
    if "expert" not in source.demonstrators:
        yield "with no demonstrator named 'expert', little is known of baselines and leaks"
    if source.no_training:
        yield f"training is refused: {source.no_training}"
    if isinstance(inner := env.unwrapped, SopBench):
        if TABLE in inner.domain.source:
            yield f"tools.py reads {TABLE}, so the labels are within its reach"
        if names := inner.domain.contradicted:
            yield f"the schemas of {', '.join(names)} forbid values that {TABLE} holds"
