"""Three clips on Sokoban, with 16 updates on each batch and a binary reward, as in the source."""

from turnax.experiments.runs.formatting import SUCCESS
from turnax.experiments.studies.comparison import figures
from turnax.experiments.studies.reproduction.experiment import Experiment, Keys
from turnax.experiments.studies.reproduction.measures import means, saving
from turnax.experiments.studies.reproduction.running import Reproduction
from turnax.experiments.studies.reproduction.verdicts import above, times

SEEDS = 10
CLIPPED = "train/clip_frac"
WARM = {"extends": "sokoban-study"}
SHARED = WARM | {
    "steps": 200,
    "rl.minibatches": 16,
    "eval.every": 25,
    "tune": {"rl.learning_rate": [1e-4, 3e-4, 9e-4]},
}
BINARY = {"algo.signal": "success"}
ARMS: dict[str, Keys] = {
    "GRPO": {"algo": "grpo"} | BINARY,
    "DAPO": {"algo": "dapo", "algo.resample": 0} | BINARY,  # its clip alone, for equal budgets
    "CISPO": {"algo": "cispo"} | BINARY,
}


def study(experiment: Experiment) -> Reproduction:
    warm = experiment.warm_start("Sokoban", WARM, for_tuning=True)
    arms = experiment.train("Sokoban", SHARED, ARMS, [warm])
    grpo, dapo, cispo = methods = list(arms.values())
    panels = {
        "success": figures.curves(methods, SUCCESS),
        "final": figures.final_scores(methods, SUCCESS),
    }
    lead = cispo.finals(SUCCESS) - grpo.finals(SUCCESS)
    parts = [
        times(
            "CISPO has DAPO's result in half the steps",
            "DAPO's steps to the same success, over CISPO's",
            saving(dapo, cispo, "steps"),
            2,
        ),
        above("CISPO beats GRPO", "final success, CISPO less GRPO", lead, 0, matters=0.02),
    ]
    clips = above("GRPO's clip acts", "the share of tokens that it clips", means(grpo, CLIPPED), 0)
    claim = "With 16 updates per batch, CISPO beats GRPO, and has DAPO's result in half the steps."
    return Reproduction(claim, "MiniMax-M1 (arXiv 2506.13585).", parts, panels, besides=[clips])
