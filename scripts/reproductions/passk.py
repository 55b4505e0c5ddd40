"""grpo_passk against GRPO on the game's binary success, with no KL term to keep either diverse."""

from turnax.experiments.runs import style
from turnax.experiments.studies.comparison import figures
from turnax.experiments.studies.reproduction.experiment import Experiment
from turnax.experiments.studies.reproduction.running import Reproduction
from turnax.experiments.studies.reproduction.verdicts import above

SHARED = {"extends": "game-grpo", "steps": 40, "curriculum": "off", "rl.kl_coef": 0.0}
SHARED |= {"eval.temperature": 1.0, "eval.every": 5, "eval.pass_k": 16}
ARMS = {
    "GRPO": {"algo": "grpo", "algo.signal": "success"},
    "grpo_passk": {"algo": "grpo_passk", "algo.signal": "success"},
}
RATES = [{"rl.learning_rate": rate} for rate in (4e-4, 1e-3, 2.5e-3)]


def study(experiment: Experiment) -> Reproduction:
    warm = experiment.warm_start("game", {"extends": "game"}, for_tuning=True)
    rates = dict.fromkeys(ARMS, RATES)
    methods = list(experiment.train("game", SHARED, ARMS, [warm], rates).values())
    figure, (by_k, entropy) = style.panels(2)
    figures.draw_pass_at_k(by_k, methods)
    figures.draw_curves(entropy, methods, "rollout/entropy")
    entropy.set(ylabel="entropy of sampled tokens, nats")
    style.legend(figure)

    k = max(methods[0].runs[0].pass_at_k())
    (grpo_1, passk_1), (grpo_k, passk_k) = (
        [m.finals(f"eval/pass@{n}") for m in methods] for n in (1, k)
    )
    parts = [
        above(
            "It keeps more pass@k",
            f"pass@{k}, grpo_passk less GRPO",
            passk_k - grpo_k,
            0,
            matters=0.02,
        ),
        above("It costs pass@1", "pass@1, GRPO less grpo_passk", grpo_1 - passk_1, 0, matters=0.02),
    ]
    claim = "grpo_passk keeps more pass@k than GRPO, at a cost in pass@1."
    return Reproduction(claim, parts, figure)
