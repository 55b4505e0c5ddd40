"""DMPO against DPO on the game, with the expert's episode chosen over the novice's failure.

That is clean or noisy. The control has the clean pairs, with the longer side cut to the length of
the shorter.
"""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from turnax.envs import text
from turnax.envs.gym_view import GymView
from turnax.experiments.config.schema import EnvConfig, RolloutConfig
from turnax.experiments.core.files import write_text
from turnax.experiments.runs.formatting import SUCCESS
from turnax.experiments.studies.comparison import figures
from turnax.experiments.studies.reproduction.experiment import Experiment, Keys
from turnax.experiments.studies.reproduction.measures import firsts
from turnax.experiments.studies.reproduction.running import Reproduction
from turnax.experiments.studies.reproduction.verdicts import above
from turnax.experiments.tasks.environments import open_env_spec
from turnax.experiments.tasks.episode import Action, Episode, Start
from turnax.experiments.tasks.guard import GuardedEnv
from turnax.experiments.tasks.runner import EnvRunner

Script = Callable[[Any, np.random.Generator], str]

SEEDS = 20
PAIRS = 256
SHARED = {"extends": "game-dpo", "steps": 100, "preference.batch_size": 16, "eval.every": 25}
SHARED |= {"tune": {"preference.learning_rate": [2e-4, 5e-4, 1.2e-3], "algo.beta": [0.3, 1.0, 3.0]}}
ARMS: dict[str, Keys] = {"DPO": {"algo": "dpo"}, "DMPO": {"algo": "dmpo"}}
CONTROL = "equal lengths"


def _scripted(name: str) -> Script:
    return lambda env, rng: env.demonstrators[name](rng)


def _rambler(env: GymView, rng: np.random.Generator) -> str:
    """The novice, but 40% of its turns are a random call."""
    if rng.random() >= 0.4:
        return env.demonstrators["novice"](rng)
    tool = int(rng.integers(len(env.declaration.tools)))
    return text.call_text(env.declaration, tool, [int(rng.integers(2))])


# The novice fails by dying at its first crossing, so its side is about a third as long.
REJECTED = {"unequal lengths": _scripted("novice"), "noisy rejected": _rambler}
REJECTED[CONTROL] = REJECTED["unequal lengths"]


def _pairs(condition: str, seed: int) -> Iterator[dict[str, Any]]:
    spec, rng = open_env_spec(EnvConfig(name="game")), np.random.default_rng(seed)
    env = GuardedEnv(spec, RolloutConfig.step_timeout)

    def run(script: Script, task: int) -> Episode:
        runner = EnvRunner(env, spec.turn_limit).reset(Start("train", task, seed))
        game = env.call("reading it", lambda wrapped: wrapped.unwrapped)
        return runner.run(Action(script(game, rng)) for _ in itertools.count()).episode

    for task in rng.permutation(spec.num_tasks("train")).tolist():
        if not (episode := run(REJECTED[condition], task)).success:
            worse, better = episode.messages, run(_scripted("expert"), task).messages
            end = min(len(better), len(worse)) if condition == CONTROL else None
            sides = {"chosen": better[2:end], "rejected": worse[2:end]}
            yield {"prompt": worse[:2], "tools": spec.tools, **sides}


def _data(experiment: Experiment, condition: str, seed: int) -> Keys:
    path = experiment.folder.path / f"{condition.replace(' ', '-')}-{seed}.jsonl"
    if not path.exists():
        rows = itertools.islice(_pairs(condition, seed), 8 if experiment.toy else PAIRS)
        write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
    return {"preference.data": str(path)}


def study(experiment: Experiment) -> Reproduction:
    warm = experiment.warm_start("game", {"extends": "game"}, for_tuning=True)
    leads, gains, panels = {}, [], {}
    for condition in REJECTED:
        per_seed = warm, functools.partial(_data, experiment, condition)
        dpo, dmpo = experiment.train(condition, SHARED, ARMS, per_seed, budget=8).values()
        panels[condition] = figures.curves([dpo, dmpo], SUCCESS, title=condition)
        leads[condition] = dmpo.finals(SUCCESS) - dpo.finals(SUCCESS)
        gain = dpo.finals(SUCCESS) - firsts(dpo, SUCCESS)
        gains.append(above(f"DPO learns with {condition}", "its gain", gain, 0, matters=0.02))
    *parts, control = (
        above(f"It does with {condition}", "final success, DMPO less DPO", lead, 0, matters=0.02)
        for condition, lead in leads.items()
    )
    extra = leads["unequal lengths"] - leads[CONTROL]
    measure = "DMPO's lead with unequal lengths, less that with equal ones"
    besides = [control, above("Length is a cause", measure, extra, 0, matters=0.02), *gains]
    claim = "DMPO beats DPO where trajectories differ in length or the rejected ones are noisy."
    return Reproduction(claim, "DMPO (arXiv 2406.14868).", parts, panels, besides=besides)
