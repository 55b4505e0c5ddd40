"""The 75% rule against no filter, on Sokoban and FrozenLake. Probes count as rollouts.

On a pool of 4,000 tasks the rule forgets most of them before they come again, so Sokoban is also
played on a pool that is small enough to remember.
"""

from turnax.experiments.runs.formatting import SUCCESS
from turnax.experiments.studies.comparison import figures
from turnax.experiments.studies.reproduction.experiment import Experiment, Keys
from turnax.experiments.studies.reproduction.measures import saving
from turnax.experiments.studies.reproduction.running import Reproduction
from turnax.experiments.studies.reproduction.verdicts import above, times

SEEDS = 10
HARM = 0.02  # of final success
SMALL_POOL = "Small-pool Sokoban"
SOKOBAN = {"extends": "sokoban-study", "steps": 400}
TASKS: dict[str, Keys] = {
    "Sokoban": SOKOBAN,
    "FrozenLake": {"extends": "lake-study"},
    SMALL_POOL: SOKOBAN | {"env.tasks": 640, "eval.tasks": 128, "eval.samples": 8},
}
ARMS: dict[str, Keys] = {"no filter": {"curriculum": "off"}, "default": {"curriculum": "estimate"}}
# A step that probes the small pool's 512 training tasks costs as many rollouts as 33 that do not.
PROBE: dict[str, Keys] = {"published rule": {"curriculum": "probe", "steps": 12, "eval.every": 2}}


def study(experiment: Experiment) -> Reproduction:
    parts = []
    harmless = []
    panels = {}
    measure = "rollouts to the same success with no filter, over its own"
    tests = len(TASKS) + len(PROBE)
    for task, shared in TASKS.items():
        warm = experiment.warm_start(task, shared)
        arms = experiment.train(task, shared, ARMS | (PROBE if task == SMALL_POOL else {}), [warm])
        plain, *rules = methods = list(arms.values())
        panels[task] = figures.curves(methods, SUCCESS, "rollouts", title=task)
        for rule in rules:
            ratios = saving(plain, rule, "rollouts")
            parts.append(times(f"The {rule.label} does on {task}", measure, ratios, 2, tests=tests))

        lead = arms["default"].finals(SUCCESS) - plain.finals(SUCCESS)
        claim = f"The default costs under 2 points on {task}"
        harmless.append(above(claim, "final success, the default less no filter", lead, -HARM))
    claim = "The 75% rule halves the rollouts needed to reach a given success."
    source = "A rule of thumb. Bae et al. (arXiv 2504.03380) halve the steps with a similar filter."
    return Reproduction(claim, source, parts, panels, need_all=False, besides=harmless)
