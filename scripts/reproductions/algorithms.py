"""Eight algorithms on Sokoban and FrozenLake, with equal episodes, steps and tuning.

The presets hold what they share. DMPO is offline: it plays all its episodes with the warm start,
and trains on at most one pair from each group.
"""

from typing import NamedTuple

from turnax.experiments.runs.formatting import SUCCESS
from turnax.experiments.studies.comparison import figures
from turnax.experiments.studies.comparison.compare import write_comparison
from turnax.experiments.studies.comparison.methods import Method
from turnax.experiments.studies.reproduction.experiment import Experiment, Keys
from turnax.experiments.studies.reproduction.running import Reproduction
from turnax.experiments.studies.reproduction.verdicts import Part, above


class Task(NamedTuple):
    preset: str
    rates: list[float]  # the learning rates from which each method's search starts
    value_coef: float  # PPO's. The critic shares the policy's layers, and its loss grows as reward²


SEEDS = 14  # with fewer, no interval of a share near a half can be within 5 points
TUNING_BUDGET = 5  # learning rates, at most
TASKS = {
    "Sokoban": Task("sokoban-study", [2e-4, 6e-4, 1.8e-3], value_coef=0.02),
    "FrozenLake": Task("lake-study", [5e-4, 1.5e-3, 4.5e-3], value_coef=0.5),
}
DMPO: Keys = {
    "algo": "dmpo",
    "algo.beta": 2.0,  # at 0.3 the policy stops writing valid moves
    "preference.tasks": 600 * 16,  # the groups that an online method plays in all its steps
    "preference.batch_size": 16,
    "preference.schedule": "linear",
}


def arms_on(task: Task) -> dict[str, Keys]:
    online = {"tune": {"rl.learning_rate": task.rates}}
    return {
        "GRPO": {"algo": "grpo", **online},
        "RLOO": {"algo": "rloo", **online},
        "grpo_passk": {"algo": "grpo_passk", **online},
        "CISPO": {"algo": "cispo", **online},
        "PPO": {"algo": "ppo", "rl.value_coef": task.value_coef, **online},
        "GiGPO": {"algo": "gigpo", **online},
        "REINFORCE++": {"algo": "reinforce_pp", **online},
        "DMPO": {**DMPO, "tune": {"preference.learning_rate": task.rates}},
    }


def study(experiment: Experiment) -> Reproduction:
    parts: list[Part] = []
    curves = {}
    leads = {}
    for name, task in TASKS.items():
        arms = arms_on(task)
        if experiment.toy and parts:  # each has run once by now
            arms = {label: arms[label] for label in ("GRPO", "DMPO")}
        shared = {"extends": task.preset}
        warm = experiment.warm_start(name, shared, for_tuning=True)
        trained = experiment.train(name, shared, arms, [warm], budget=TUNING_BUDGET)

        grpo, *others = methods = list(trained.values())
        write_comparison(methods, experiment.folder.path / name, SUCCESS, environments=len(TASKS))
        curves[f"{name}_curves"] = figures.curves(methods, SUCCESS, title=name)
        leads[f"{name}_leads"] = figures.leads(methods, SUCCESS, title=name)
        parts += [_differs(name, method, grpo, len(TASKS) * len(others)) for method in others]
    claim = "At equal budgets and tuning, some algorithm differs from GRPO."
    source = "None. docs/algorithms.md names the paper of each algorithm."
    return Reproduction(claim, source, parts, curves | leads, need_all=False)


def _differs(task: str, method: Method, grpo: Method, tests: int) -> Part:
    high, low = sorted([method, grpo], key=lambda own: -own.finals(SUCCESS).mean())
    lead = high.finals(SUCCESS) - low.finals(SUCCESS)
    claim = f"On {task}, {method.label} differs from GRPO"
    measure = f"final success, {high.label} less {low.label}"
    return above(claim, measure, lead, 0, matters=0.02, tests=tests)
