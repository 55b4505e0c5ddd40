"""WebRL's three parts on `ops`, from a pool in which the warm start seldom knows the right fix.

As on a web page, an episode shows whether it worked, so judging it is easier than solving it. Arms
that probe new tasks take fewer steps, for equal rollouts. The episodes that a judge learns from are
not counted, which favours the arms that have one.
"""

from typing import Any

import numpy as np

from turnax.experiments.runs.formatting import SUCCESS
from turnax.experiments.studies.comparison import figures
from turnax.experiments.studies.comparison.methods import Method
from turnax.experiments.studies.reproduction.experiment import Experiment, start_from
from turnax.experiments.studies.reproduction.measures import against, means
from turnax.experiments.studies.reproduction.running import Reproduction
from turnax.experiments.studies.reproduction.verdicts import Part, above, near
from turnax.scripts.reproductions.variants import named

SEEDS = 10
TASKS, PHASES, PHASE_STEPS, PROPOSALS = 8, 7, 8, 64
STEPS, PROBING_STEPS = PHASES * PHASE_STEPS, (PHASES - 1) * PROPOSALS // TASKS
EVERY_TASK = {"extends": "ops", "env": named("half_known")}
WARM = EVERY_TASK | {"sft.demonstrator": "trainee", "sft.episodes": 2048, "sft.steps": 400}
WARM["env"] = named("half_known", least=5)  # or it would seldom see how an episode ends
# The source's judge also learns from policies that are stronger than the one it will score.
JUDGE = EVERY_TASK | {"algo": "judge", "steps": 300, "judge.episodes": 2048, "eval.every": 0}
JUDGE |= {"judge.demonstrator": "novice", "judge.demonstrator_share": 0.5}
SHARED = EVERY_TASK | {
    "env": named("half_known", most=1),
    "steps": STEPS + PROBING_STEPS,
    "rl.tasks": TASKS,
    "rl.phase_steps": PHASE_STEPS,
    "rl.learning_rate": 1e-3,
    "rl.kl_coef": 0.05,
    "eval.every": PHASE_STEPS,
    "eval.samples": 2,
    "eval.temperature": 1.0,
}
EVOLVING = {
    "steps": STEPS,
    "evolution.proposals": PROPOSALS,
    "evolution.proposer": named("more_alike")["name"],
    # As in the source, a task is kept from 5% success, and a phase trains on the new tasks.
    "curriculum.low": 0.05,
    "curriculum.hard_weight": 0.02,
}
ADAPTIVE = {"rl.kl_anchor": "phase", "replay.episodes": 16}
VERIFIED: dict[str, Any] = {
    "GRPO": {"curriculum": "off"},
    "75% rule": {"curriculum.mastered_weight": 0.0},
    "less the judge": EVOLVING | ADAPTIVE,
}
JUDGED: dict[str, Any] = {
    "full method": EVOLVING | ADAPTIVE,
    "less evolving tasks": ADAPTIVE,
    "less adaptive updates": EVOLVING,
}


def _success_at(method: Method, rollouts: float) -> np.ndarray:
    return np.array(
        [np.interp(rollouts, *against(run, SUCCESS, "rollouts")) for run in method.runs]
    )


def study(experiment: Experiment) -> Reproduction:
    warm = experiment.warm_start("ops", WARM)
    judges = experiment.train("ops", JUDGE, {"judge": {}}, [warm])["judge"]
    judge_of = start_from(judges)
    arms = experiment.train("ops", SHARED, VERIFIED, [warm])
    arms |= experiment.train(
        "ops", SHARED, JUDGED, [warm, lambda s: {"rl.judge": judge_of(s)["policy"]}]
    )
    methods = [arms[label] for label in ("GRPO", "75% rule", *JUDGED, "less the judge")]
    budget = min(max(run.spent("rollouts").values()) for m in methods for run in m.runs)
    scores = {method.label: _success_at(method, budget) for method in methods}

    at_budget = f"held-out success at {budget:,.0f} rollouts"
    panels = {
        "curves": figures.curves(methods, SUCCESS, "rollouts"),
        "final": figures.intervals(methods, list(scores.values()), xlabel=at_budget),
    }

    def lead(claim: str, first: str, second: str) -> Part:
        measure = f"success at equal rollouts: {first}, minus {second}"
        return above(claim, measure, scores[first] - scores[second], 0, matters=0.02)

    signal = means(arms["GRPO"], "rollout/success")
    parts = [
        lead("The full method beats plain GRPO", "full method", "GRPO"),
        lead("It beats the 75% rule", "full method", "75% rule"),
    ]
    fooled = means(arms["full method"], "rollout/judge/false_positive_rate")
    besides = [
        near("GRPO gets no signal", "its success over training", signal, 0, 0.01),
        near("The judge is not fooled", "failures that it passes in training", fooled, 0, 0.1),
        lead("Evolving tasks help", "full method", "less evolving tasks"),
        lead("Adaptive updates help", "full method", "less adaptive updates"),
        lead("The judge costs success", "less the judge", "full method"),
        lead("With the verifier, the method beats the 75% rule", "less the judge", "75% rule"),
    ]
    claim = (
        "From a pool that is nearly all too hard, evolving tasks, a learned judge and adaptive "
        "updates together learn more than GRPO or the 75% rule, at equal rollouts."
    )
    return Reproduction(claim, "WebRL (arXiv 2411.02337).", parts, panels, besides=besides)
