"""Who plays the episodes that offline stages learn from: a script, or a policy."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from turnax.algos.policy.transformer import Variables
from turnax.experiments import seeding
from turnax.experiments.config.schema import RolloutConfig
from turnax.experiments.devices import Devices
from turnax.experiments.errors import UserError, suggestion
from turnax.experiments.rollout.dialogue import Dialogue
from turnax.experiments.rollout.environments import attribute
from turnax.experiments.rollout.episode import Episode
from turnax.experiments.rollout.guard import EnvError, GuardedEnv
from turnax.experiments.rollout.played import report_problems
from turnax.experiments.rollout.request import Request, Start
from turnax.experiments.rollout.sources import open_hosted

# Plays a request, with each group from its own start.
Player = Callable[[Request, Sequence[Start]], list[Episode]]


def demonstrator(dialogue: Dialogue, name: str) -> Player:
    env = dialogue.env
    if name not in env.demonstrators:
        hint = suggestion(name, env.demonstrators)
        raise UserError(f"{env.name} has no demonstrator {name!r}. {hint}")
    return functools.partial(_demonstrate, dialogue, name)


@contextlib.contextmanager
def policy_player(
    dialogue: Dialogue, variables: Variables, config: RolloutConfig, devices: Devices, most: int
) -> Iterator[Player]:
    with contextlib.closing(open_hosted(dialogue, config, devices, most)) as rollouts:
        yield functools.partial(rollouts.episodes, variables)


def _demonstrate(
    dialogue: Dialogue, name: str, request: Request, starts: Sequence[Start]
) -> list[Episode]:
    episodes = []
    with GuardedEnv(dialogue.env, dialogue.step_timeout) as env:
        for start in starts:
            for member in range(request.group_size):
                episode, rng = Episode(dialogue, env, start), seeding.generator(start.seed, member)
                while episode.end is None:
                    _take_turn(episode, name, rng)
                episodes.append(episode)
    report_problems(episodes, dialogue.env.name, request.is_evaluation)
    return episodes


def scripted_message(env: GuardedEnv, name: str, rng: np.random.Generator) -> str:
    what = f"the demonstrator {name!r}"
    try:
        text = env.call(what, lambda own: attribute(own, "demonstrators")[name](rng))
    except EnvError as error:
        raise UserError(f"{what} failed: {error}") from error
    if not isinstance(text, str):
        raise UserError(f"{what} must return a str, not {type(text).__name__}")
    return text


def _take_turn(episode: Episode, name: str, rng: np.random.Generator) -> None:
    text = scripted_message(episode.env, name, rng)
    dialogue = episode.dialogue
    tokens = dialogue.chat.turn({"role": "assistant", "content": text}, dialogue.env.tools)
    if len(tokens) > (limit := dialogue.limits.turn_tokens):
        raise UserError(
            f"a turn of the demonstrator {name!r} takes {len(tokens)} tokens, "
            f"and rollout.turn_tokens is {limit}"
        )
    tokens = tokens[: episode.room]
    episode.act(tokens, [0.0] * len(tokens))
