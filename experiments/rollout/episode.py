"""One episode of a gymnasium text environment, recorded as tokens."""

import itertools
import logging
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from turnax.algos.trajectory import End, Host, Trajectory
from turnax.experiments import hosts
from turnax.experiments.errors import UserError, describe
from turnax.experiments.rollout.dialogue import Dialogue
from turnax.experiments.rollout.environments import TextEnv
from turnax.experiments.rollout.request import Start

_log = logging.getLogger(__name__)


class Episode:
    def __init__(self, dialogue: Dialogue, env: TextEnv, start: Start) -> None:
        self.dialogue, self.env, self.start = dialogue, env, start
        self.texts: list[str] = []  # the prompt, then each turn and the reply to it
        self.tokens: list[int] = []
        self.logp: list[float] = []
        self.turn: list[int] = []
        self.rewards: list[float] = []
        self.metrics: dict[str, float] = {}
        self.success = self.judged = False
        self.end: End | None = None
        self.error: str | None = None
        try:
            prompt = dialogue.env.reset(env, start.split, start.task, start.seed, start.step)
        except UserError:
            raise
        except Exception as error:
            self._lose(error)
        else:
            self.texts.append(prompt)
            self._read(dialogue.opening(prompt))
        for tokens in start.history:
            if self.end is None:
                self.act(tokens, [0.0] * len(tokens))

    @property
    def total_reward(self) -> float:
        return round(math.fsum(self.rewards), 6)  # so that float32 rewards meet a threshold of 2.1

    def said(self, turn: int) -> tuple[int, ...]:
        return tuple(token for token, t in zip(self.tokens, self.turn, strict=True) if t == turn)

    @property
    def room(self) -> int:
        """How many tokens the next turn may have."""
        limits = self.dialogue.limits
        return min(limits.turn_tokens, limits.max_tokens - len(self.tokens))

    def act(self, tokens: Sequence[int], logp: Sequence[float]) -> None:
        """Plays one turn. A turn that was cut short is played as far as it got."""
        self._append(tokens, logp, len(self.rewards))
        message = self.dialogue.chat.decode(tokens)
        try:
            result = self.env.step(message)
        except Exception as error:
            return self._lose(error)
        observation, reward, terminated, truncated, info = checked_step(
            self.dialogue.env.name, result
        )
        if not math.isfinite(reward):
            return self._lose(ValueError(f"the reward is {reward}"))
        self.rewards.append(reward)
        self.texts += [message, observation]
        self.success = bool(info.get("success", False))
        self.metrics |= {
            str(name): float(value)
            for name, value in (info.get("metrics") or {}).items()
            if isinstance(value, numbers.Real | np.bool_)
        }
        if terminated:
            self.end = End.FINISHED
        elif truncated or len(self.rewards) == self.dialogue.limits.max_turns:
            self.end = End.TURN_LIMIT
        self.judged = "success" in info
        return self._read(self.dialogue.reply(tokens[-1], observation))

    def _read(self, tokens: Sequence[int]) -> None:
        if len(self.tokens) + len(tokens) < self.dialogue.limits.max_tokens:
            self._append(tokens, [0.0] * len(tokens), -1)
        elif self.end is None:
            self.end = End.TOKEN_LIMIT

    def _append(self, tokens: Sequence[int], logp: Sequence[float], turn: int) -> None:
        self.tokens += tokens
        self.logp += logp
        self.turn += [turn] * len(tokens)

    def _lose(self, error: Exception) -> None:
        _log.debug("the environment failed on task %d", self.start.task, exc_info=error)
        self.end, self.error, self.success = End.ENV_ERROR, describe(error), False


def checked_step(name: str, result: Any) -> tuple[str, float, bool, bool, Mapping[str, Any]]:
    """A broken protocol is the user's to fix, where an exception only loses an episode."""
    try:
        observation, reward, terminated, truncated, info = result
        reward = float(reward)
    except (TypeError, ValueError):
        raise UserError(
            f"{name}: step() must give (observation, reward, terminated, truncated, info)"
        ) from None
    if not isinstance(observation, str):
        raise UserError(f"{name}: an observation must be a str, not {type(observation).__name__}")
    if not isinstance(info, Mapping) or not isinstance(info.get("metrics") or {}, Mapping):
        raise UserError(f"{name}: info and info['metrics'] must be dictionaries")
    if terminated and "success" not in info:
        raise UserError(f"{name}: the last info must hold 'success', the verifier's verdict")
    return observation, reward, bool(terminated), bool(truncated), info


def report_problems(episodes: Sequence[Episode]) -> None:
    """Of these episodes and of those that other hosts played with them."""
    shares = hosts.gather([(episode.error, episode.judged) for episode in episodes])
    errors, judged = zip(*itertools.chain(*shares), strict=True)
    if lost := [error for error in errors if error]:
        if len(lost) == len(errors):
            name = episodes[0].dialogue.env.name
            raise UserError(f"{name} failed in every episode, with {lost[0]}")
        _log.warning("%.3g%% of episodes lost to %s", 100 * len(lost) / len(errors), lost[0])
    if not any(judged):
        _log.warning("no episode reached an info with 'success', so all count as failures")


def to_trajectory(dialogue: Dialogue, episodes: Sequence[Episode]) -> Trajectory:
    def padded(name: str, width: int, fill: int, dtype: type) -> Host:
        rows: Host = np.full((len(episodes), width), fill, dtype)
        for row, episode in zip(rows, episodes, strict=True):
            values = getattr(episode, name)
            row[: len(values)] = values
        return rows

    limits = dialogue.limits
    names = sorted({name for episode in episodes for name in episode.metrics})
    return Trajectory(
        prefix=dialogue.prefix,
        tokens=padded("tokens", limits.max_tokens, 0, np.int32),
        length=np.array([len(episode.tokens) for episode in episodes], np.int32),
        logp=padded("logp", limits.max_tokens, 0, np.float32),
        turn=padded("turn", limits.max_tokens, -1, np.int32),
        rewards=padded("rewards", limits.max_turns, 0, np.float32),
        success=np.array([episode.success for episode in episodes], bool),
        end=np.array([episode.end for episode in episodes], np.int32),
        task=np.array([episode.start.task for episode in episodes], np.int32),
        metrics={
            name: np.array([e.metrics.get(name, np.nan) for e in episodes], np.float32)
            for name in names
        },
    )
