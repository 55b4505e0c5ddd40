"""SFT and DPO against riflemen alone, where smoke is the only safe route, then RL against all."""

import numpy as np

from turnax.experiments.runs import style
from turnax.experiments.studies.comparison import figures
from turnax.experiments.studies.reproduction.experiment import Experiment, firsts, start_from
from turnax.experiments.studies.reproduction.running import Reproduction
from turnax.experiments.studies.reproduction.verdicts import above
from turnax.scripts.reproductions.variants import named

ROUTES = {
    "smoke_route": "rifleman: success by smoke",
    "dash": "rifleman: exposed crossing",
    "new_route": "others: success by a route not shown",
}
SAMPLED = {"eval.temperature": 1.0, "eval.samples": 4, "eval.every": 0, "eval.pass_k": 0}
RIFLEMEN = SAMPLED | {"env": named("routes", riflemen_only=True)}
SFTStage = {"extends": "game", "sft.demonstrator": "recruit", "sft.steps": 60}
DPO = {"extends": "game-dpo", "steps": 20, "preference.tasks": 64, "preference.batch_size": 16}
# A KL term would hold the policy to the one route that it was shown.
RLStage = {
    "extends": "game-grpo",
    "env": named("routes", riflemen_only=False),
    "steps": 120,
    "rl.kl_coef": 0.0,
}


def study(experiment: Experiment) -> Reproduction:
    warm = experiment.warm_start("riflemen", RIFLEMEN | SFTStage)
    dpo = experiment.train("riflemen", RIFLEMEN, {"DPO": DPO}, [warm])["DPO"]
    rl = experiment.train("all", SAMPLED, {"GRPO": RLStage}, [start_from(dpo)])["GRPO"]
    smoke, dash, new = shares = [
        np.transpose([firsts(dpo, name), dpo.finals(name), rl.finals(name)])
        for name in (f"eval/metrics/{route}" for route in ROUTES)
    ]
    figure, (axes,) = style.panels(1)
    for label, own, look in zip(ROUTES.values(), shares, style.looks(["grpo"] * 3), strict=True):
        figures.band(axes, ["SFT", "preferences", "RL"], own, label, look)
    style.as_shares(axes, "held-out episodes")
    axes.set(xlabel="after")
    style.legend(figure)

    parts = [
        above(
            "SFT teaches the safe route", "successes by smoke against riflemen", smoke[:, 0], 0.5
        ),
        above(
            "Preferences suppress the shortcut",
            "the fall in exposed crossings",
            dash[:, 0] - dash[:, 1],
            0,
            matters=0.02,
        ),
        above(
            "RL finds routes that no demonstration had",
            "the rise in safe successes against other enemies",
            new[:, 2] - new[:, 1],
            0,
            matters=0.02,
        ),
    ]
    claim = (
        "On the game, SFT teaches the safe route, preferences suppress the risky shortcut, and RL "
        "finds routes that no demonstration had."
    )
    return Reproduction(claim, parts, figure)
