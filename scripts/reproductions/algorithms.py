"""Eight algorithms on Sokoban and FrozenLake, with equal episodes, steps and tuning.

The presets hold what they share. DMPO is offline: it plays all its episodes with the warm start,
and trains on at most one pair from each group.
"""

from turnax.experiments.runs.formatting import SUCCESS
from turnax.experiments.studies.comparison import figures
from turnax.experiments.studies.comparison.compare import write_comparison
from turnax.experiments.studies.comparison.methods import Method
from turnax.experiments.studies.reproduction.experiment import Experiment, Keys
from turnax.experiments.studies.reproduction.running import Reproduction
from turnax.experiments.studies.reproduction.verdicts import Part, above

SEEDS = 10
TUNING_BUDGET = 8  # learning rates, at most
# Each task's preset, and the learning rates from which the search starts.
TASKS = {
    "Sokoban": ("sokoban-study", [2e-4, 6e-4, 1.8e-3]),
    "FrozenLake": ("lake-study", [5e-4, 1.5e-3, 4.5e-3]),
}
ONLINE: dict[str, Keys] = {
    "GRPO": {"algo": "grpo"},
    "RLOO": {"algo": "rloo"},
    "grpo_passk": {"algo": "grpo_passk"},
    "CISPO": {"algo": "cispo"},
    "PPO": {"algo": "ppo"},
    "GiGPO": {"algo": "gigpo"},
    "REINFORCE++": {"algo": "reinforce_pp"},
}
DMPO: Keys = {
    "algo": "dmpo",
    "algo.beta": 2.0,  # at 0.3 the policy stops writing valid moves
    "preference.tasks": 600 * 16,  # the groups that an online method plays in all its steps
    "preference.batch_size": 16,
    "preference.schedule": "linear",
}


def study(experiment: Experiment) -> Reproduction:
    parts: list[Part] = []
    curves = {}
    finals = {}
    for task, (preset, rates) in TASKS.items():
        arms = {name: {**own, "tune": {"rl.learning_rate": rates}} for name, own in ONLINE.items()}
        arms["DMPO"] = {**DMPO, "tune": {"preference.learning_rate": rates}}
        if experiment.toy and parts:  # each has run once by now
            arms = {name: arms[name] for name in ("GRPO", "DMPO")}
        shared = {"extends": preset}
        warm = experiment.warm_start(task, shared, for_tuning=True)
        trained = experiment.train(task, shared, arms, [warm], budget=TUNING_BUDGET)

        grpo, *others = methods = list(trained.values())
        write_comparison(methods, experiment.folder.path / task, SUCCESS, environments=len(TASKS))
        curves[f"{task}_curves"] = figures.curves(methods, SUCCESS, title=task)
        finals[f"{task}_final"] = figures.final_scores(methods, SUCCESS, title=task)
        parts += [_differs(task, method, grpo, len(TASKS) * len(others)) for method in others]
    claim = "At equal budgets and tuning, some algorithm differs from GRPO."
    source = "None. docs/algorithms.md names the paper of each algorithm."
    return Reproduction(claim, source, parts, curves | finals, need_all=False)


def _differs(task: str, method: Method, grpo: Method, tests: int) -> Part:
    high, low = sorted([method, grpo], key=lambda own: -own.finals(SUCCESS).mean())
    lead = high.finals(SUCCESS) - low.finals(SUCCESS)
    claim = f"On {task}, {method.label} differs from GRPO"
    measure = f"final success, {high.label} less {low.label}"
    return above(claim, measure, lead, 0, matters=0.02, tests=tests)
