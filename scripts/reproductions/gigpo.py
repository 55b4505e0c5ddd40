"""GiGPO against GRPO on Sokoban, from random moves, which often come back to the same board.

The observation is the whole state, as in the source. Everything has to be learned from rewards.
"""

from turnax.experiments.runs.formatting import SUCCESS
from turnax.experiments.studies.comparison import figures
from turnax.experiments.studies.reproduction.experiment import Experiment, Keys
from turnax.experiments.studies.reproduction.measures import firsts
from turnax.experiments.studies.reproduction.running import Reproduction
from turnax.experiments.studies.reproduction.verdicts import above

SEEDS = 10
TURNS = "rollout/turns/mean"
WARM = {"extends": "sokoban", "policy.width": 32, "policy.heads": 2, "curriculum": "off"}
SHARED = {
    "extends": "sokoban",
    "curriculum": "off",
    "steps": 800,
    "eval.every": 100,
    "eval.tasks": 1000,
    "tune": {"rl.learning_rate": [1e-3, 3e-3, 9e-3]},
}
ARMS: dict[str, Keys] = {"GRPO": {"algo": "grpo"}, "GiGPO": {"algo": "gigpo"}}


def study(experiment: Experiment) -> Reproduction:
    warm = experiment.warm_start("Sokoban", WARM, for_tuning=True)
    grpo, gigpo = methods = list(experiment.train("Sokoban", SHARED, ARMS, [warm]).values())
    panels = {
        "success": figures.curves(methods, SUCCESS),
        "final": figures.final_scores(methods, SUCCESS),
    }
    lead = gigpo.finals(SUCCESS) - grpo.finals(SUCCESS)
    part = above("GiGPO beats GRPO", "final success, GiGPO less GRPO", lead, 0, matters=0.02)
    long = above("Episodes are long", "their turns in step 1", firsts(grpo, TURNS), 8)
    claim = "Step-level groups beat GRPO on long episodes in which states repeat."
    return Reproduction(claim, "GiGPO (arXiv 2505.10978).", [part], panels, besides=[long])
