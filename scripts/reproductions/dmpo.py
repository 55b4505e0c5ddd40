"""DMPO against DPO on the game, with the expert's episode chosen over two kinds of failure."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from turnax.envs import text
from turnax.envs.game import Game
from turnax.envs.gym_view import GymView
from turnax.envs.registry import declare
from turnax.experiments.analysis import style
from turnax.experiments.comparison import figures
from turnax.experiments.comparison.statistics import iqm_interval
from turnax.experiments.files import write_text
from turnax.experiments.reproduction.lab import Keys, Lab
from turnax.experiments.reproduction.running import Study
from turnax.experiments.reproduction.verdicts import above

Player = Callable[[GymView, np.random.Generator], str]

PAIRS, GAMMAS, DEFAULT_GAMMA = 128, (0.3, 0.7, 0.95), 0.7
SHARED = {"extends": "game-dpo", "steps": 30, "preference.batch_size": 16, "eval.every": 0}
SHARED |= {"eval.pass_k": 0, "monitor.tasks": 0}
BETAS = [{"algo.beta": beta} for beta in (0.2, 0.6, 2.0)]


def _scripted(name: str) -> Player:
    return lambda env, rng: env.demonstrators[name](rng)


def _rambler(env: GymView, rng: np.random.Generator) -> str:
    """The expert, but 40% of its turns are a random call."""
    if rng.random() >= 0.4:
        return env.demonstrators["expert"](rng)
    tool = int(rng.integers(len(env.declaration.tools)))
    return text.call_text(env.declaration, tool, [int(rng.integers(2))])


# The novice fails by dying at its first crossing, so its side is about a third as long.
REJECTED = {"unequal lengths": _scripted("novice"), "noisy rejected": _rambler}


def _pairs(rejected: Player, seed: int) -> Iterator[dict[str, Any]]:
    env, rng = GymView(declare(Game())), np.random.default_rng(seed)

    def play(player: Player, task: int) -> tuple[str, list[dict[str, str]], bool]:
        prompt, turns, is_over = env.reset(seed=seed, options={"task": task})[0], [], False
        while not is_over:
            reply, _, terminated, truncated, info = env.step(message := player(env, rng))
            turns += [{"role": "assistant", "content": message}, {"role": "tool", "content": reply}]
            is_over = terminated or truncated
        return prompt, turns, info["success"]

    for task in rng.permutation(env.num_tasks).tolist():
        prompt, worse, succeeded = play(rejected, task)
        if not succeeded:
            start = [
                {"role": "system", "content": env.system_prompt},
                {"role": "user", "content": prompt},
            ]
            chosen = play(_scripted("expert"), task)[1]
            yield {"prompt": start, "tools": env.tools, "chosen": chosen, "rejected": worse}


def _data(lab: Lab, condition: str, seed: int) -> Keys:
    path = lab.folder.path / f"{condition.replace(' ', '-')}-{seed}.jsonl"
    if not path.exists():
        rows = itertools.islice(_pairs(REJECTED[condition], seed), 8 if lab.toy else PAIRS)
        write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
    return {"preference.data": str(path)}


def study(lab: Lab) -> Study:
    gammas = (DEFAULT_GAMMA,) if lab.toy else GAMMAS
    arms: dict[str, Keys] = {"DPO": {"algo": "dpo"}}
    arms |= {f"DMPO {gamma}": {"algo": "dmpo", "algo.gamma": gamma} for gamma in gammas}
    warm = lab.warm_start("game", {"extends": "game"}, for_tuning=True)
    figure, panels = style.panels(len(REJECTED), sharey=True)
    parts, (dpo_look, dmpo_look) = [], style.looks(["dpo", "dmpo"])
    for condition, axes in zip(REJECTED, panels, strict=True):
        per_seed = warm, functools.partial(_data, lab, condition)
        methods = lab.train(condition, SHARED, arms, per_seed, dict.fromkeys(arms, BETAS))
        dpo, *by_gamma = (method.finals(figures.SUCCESS) for method in methods.values())
        value, low, high = map(float, iqm_interval(dpo, are_shares=True))
        axes.axhline(value, color=dpo_look["color"], label="DPO")
        axes.axhspan(low, high, color=dpo_look["color"], alpha=0.15, linewidth=0)
        figures.band(axes, gammas, np.transpose(by_gamma), "DMPO", dmpo_look)
        style.as_shares(axes, "final held-out success")
        axes.label_outer()
        axes.set(title=condition, xlabel="γ", xticks=gammas, xlim=(0.2, 1))
        lead = by_gamma[gammas.index(DEFAULT_GAMMA)] - dpo
        measure = f"final success, DMPO at γ = {DEFAULT_GAMMA} less DPO"
        parts.append(above(f"It does with {condition}", measure, lead, 0, matters=0.02))
    style.legend(figure)
    claim = "DMPO beats DPO where trajectories differ in length or the rejected ones are noisy."
    return Study(claim, parts, figure)
