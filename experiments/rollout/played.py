"""Episodes that are over, whether an environment or a harness held them."""

import itertools
import logging
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from turnax.algos.trajectory import End, Host
from turnax.experiments import hosts
from turnax.experiments.data.conversations import Conversation
from turnax.experiments.errors import UserError
from turnax.experiments.rollout.summary import Outcomes

PROMPT_TOO_LONG = "a prompt that does not fit "  # an episode's error, followed by the limit

_log = logging.getLogger(__name__)


class Played(Protocol):
    rewards: list[float]  # one for each turn
    metrics: dict[str, float]
    success: bool
    judged: bool  # whether anyone said if it succeeded
    end: End | None
    error: str | None
    seconds: float

    @property
    def truncated_turns(self) -> int: ...

    @property
    def input_tokens(self) -> float: ...

    @property
    def output_tokens(self) -> float: ...

    def conversations(self) -> list[Conversation]: ...


def report_problems(episodes: Sequence[Played], name: str, is_evaluation: bool) -> None:
    """Of these episodes and of those that other hosts played with them.

    Losing them all stops the run, unless a training batch happened to draw only long prompts.
    """
    shares = hosts.gather([(episode.error, episode.judged) for episode in episodes])
    errors, judged = zip(*itertools.chain(*shares), strict=True)
    lost = [error for error in errors if error]
    faults = [error for error in lost if not error.startswith(PROMPT_TOO_LONG)]
    if len(lost) == len(errors) and (faults or is_evaluation):
        raise UserError(f"{name} failed in every episode, with {(faults or lost)[0]}")
    for alike in filter(None, (faults, [error for error in lost if error not in faults])):
        _log.warning("%.3g%% of episodes lost to %s", 100 * len(alike) / len(errors), alike[0])
    if not any(judged) and len(lost) < len(errors):
        _log.warning("no episode reported 'success', so all count as failures")


def metric_columns(episodes: Sequence[Played]) -> dict[str, Host]:
    names = sorted({name for episode in episodes for name in episode.metrics})
    return {
        name: np.array([e.metrics.get(name, np.nan) for e in episodes], np.float32)
        for name in names
    }


def to_outcomes(episodes: Sequence[Played], samples: int) -> Outcomes:
    names = "success", "end", "output_tokens", "input_tokens", "seconds", "truncated_turns"
    columns = {name: np.array([getattr(e, name) for e in episodes]) for name in names}
    turns = np.array([len(episode.rewards) for episode in episodes])
    return Outcomes(turns=turns, metrics=metric_columns(episodes), **columns).grouped(samples)
