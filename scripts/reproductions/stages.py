"""SFT and DPO against riflemen alone, where smoke is the only safe route, then RL against all."""

import numpy as np

from turnax.experiments.analysis import style
from turnax.experiments.comparison import figures
from turnax.experiments.reproduction.lab import Lab, firsts, start_from
from turnax.experiments.reproduction.running import Study
from turnax.experiments.reproduction.verdicts import above
from turnax.scripts.reproductions.variants import named

ROUTES = {
    "smoke_route": "rifleman: success by smoke",
    "dash": "rifleman: exposed crossing",
    "new_route": "others: success by a route not shown",
}
SAMPLED = {"eval.temperature": 1.0, "eval.samples": 4, "eval.every": 0, "eval.pass_k": 0}
RIFLEMEN = SAMPLED | {"env": named("routes", riflemen_only=True)}
SFT = {"extends": "game", "sft.demonstrator": "recruit", "sft.steps": 60}
DPO = {"extends": "game-dpo", "steps": 20, "preference.tasks": 64, "preference.batch_size": 16}
# A KL term would hold the policy to the one route that it was shown.
RL = {
    "extends": "game-grpo",
    "env": named("routes", riflemen_only=False),
    "steps": 120,
    "rl.kl_coef": 0.0,
}


def study(lab: Lab) -> Study:
    warm = lab.warm_start("riflemen", RIFLEMEN | SFT)
    dpo = lab.train("riflemen", RIFLEMEN, {"DPO": DPO}, [warm])["DPO"]
    rl = lab.train("all", SAMPLED, {"GRPO": RL}, [start_from(dpo)])["GRPO"]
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
    return Study(claim, parts, figure)
