"""The inputs that an advantage may name, made from a batch of episodes."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from turnax.algos.trajectory import Trajectory
from turnax.experiments.tasks.tokenized import Limits


class _Metrics(dict[str, np.ndarray]):
    """A metric may be rare. One that no episode of a batch reported is `absent`, and noted."""

    absent: np.ndarray
    missing: list[str]

    def __missing__(self, name: str) -> np.ndarray:
        self.missing.append(name)
        return self.absent.copy()


@dataclasses.dataclass
class AdvantageInputs:
    """Each is `[groups, G, ...]`, and is computed when it is first asked for."""

    episodes: Trajectory
    size: int
    limits: Limits
    signal: str
    score: Callable[[str], np.ndarray]
    is_trial: bool = False

    @functools.cached_property
    def valid(self) -> np.ndarray:
        return self._grouped(self.episodes.valid)

    @functools.cached_property
    def success(self) -> np.ndarray:
        return self._grouped(self.episodes.success & self.episodes.valid)

    @functools.cached_property
    def rewards(self) -> np.ndarray:
        if self.signal == "success":
            return self.success.astype(np.float32)
        return self._grouped(self.episodes.returns)

    @functools.cached_property
    def metrics(self) -> _Metrics:
        metrics = _Metrics({k: self._grouped(x).copy() for k, x in self.episodes.metrics.items()})
        metrics.absent = np.where(self.is_trial, self.success, np.float32("nan"))
        metrics.missing = []
        return metrics

    @functools.cached_property
    def turn_rewards(self) -> np.ndarray:
        rewards, last = self.episodes.rewards, self.episodes.num_turns[:, None] - 1
        turns = np.arange(rewards.shape[1])
        if self.signal == "success":  # paid in the last turn
            rewards = (turns == last) * self.episodes.success[:, None].astype(np.float32)
        late = rewards * (turns > last) * (last >= 0)  # shuffled here from a longer episode
        rewards = rewards - late + (turns == last) * late.sum(-1, keepdims=True)
        return self._grouped(rewards.astype(np.float32))

    @functools.cached_property
    def turn_lengths(self) -> np.ndarray:
        lengths, (episode, token) = np.zeros(self.episodes.rewards.shape, np.int32), self._sampled
        np.add.at(lengths, (episode, self.episodes.turn[episode, token]), 1)
        return self._grouped(lengths)

    @property
    def states(self) -> np.ndarray:
        assert self.episodes.states is not None
        return np.where(self.turn_lengths > 0, self._grouped(self.episodes.states), -1)

    @functools.cached_property
    def mask(self) -> np.ndarray:
        """The inputs for each token hold only the sampled tokens, in order and from the left."""
        most = min(self.limits.max_turns * self.limits.turn_tokens, self.episodes.turn.shape[1])
        return np.asarray(np.arange(most) < self.turn_lengths.sum(-1, keepdims=True))

    @functools.cached_property
    def token_rewards(self) -> np.ndarray:
        """A turn's reward is paid at its last token."""
        rewards, ends = np.zeros(self.mask.shape, np.float32), self.turn_lengths.cumsum(-1) - 1
        where = (*np.indices(ends.shape)[:2], ends.clip(0))
        np.add.at(rewards, where, self.turn_rewards * (ends >= 0))
        return rewards

    @property
    def sampler_logp(self) -> np.ndarray:
        return self._gather(self.episodes.logp)

    @property
    def teacher_logp(self) -> np.ndarray:
        return self._gather(self.score("teacher_logp"))

    @functools.cached_property
    def values(self) -> np.ndarray:
        return self._gather(self.score("values"))

    def scatter(self, x: np.ndarray) -> np.ndarray:
        """From the shape of `mask` to that of the episodes' tokens."""
        result = np.zeros(self.episodes.turn.shape, np.float32)
        result[self._sampled] = x[self.mask]
        return result

    def for_plugin(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Copies. A lost episode gets its group's mean reward, so it cannot move a baseline."""
        inputs = {name: copy.copy(x) for name, x in inputs.items()}
        for name in inputs.keys() & {"rewards", "turn_rewards"}:
            x, kept = inputs[name], self.valid if name == "rewards" else self.valid[..., None]
            mean = (x * kept).sum(1, keepdims=True) / np.maximum(kept.sum(1, keepdims=True), 1)
            inputs[name] = np.where(kept, x, mean).astype(np.float32)
        return inputs

    @functools.cached_property
    def _sampled(self) -> tuple[np.ndarray, np.ndarray]:
        """By episode and then by turn, which a harness's rows need not follow."""
        episode, token = np.nonzero((self.episodes.turn >= 0) & self.episodes.valid[:, None])
        order = np.lexsort([self.episodes.turn[episode, token], episode])
        return episode[order], token[order]

    def _gather(self, x: np.ndarray) -> np.ndarray:
        result = np.zeros(self.mask.shape, np.float32)
        result[self.mask] = x[self._sampled]
        return result

    def _grouped(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(-1, self.size, *x.shape[1:])


def made_up_episodes(count: int, limits: Limits) -> Trajectory:
    """Episodes of varied lengths, of one token a turn, on which to try a user's function."""
    rng, turns = np.random.default_rng(0), np.arange(limits.max_turns)
    live = turns <= rng.integers(limits.max_turns, size=(count, 1))
    live[0], zeros = True, np.zeros(count, np.int32)
    turn = np.pad(np.where(live, turns, -1), [(0, 0), (0, 1)], constant_values=-1)
    return Trajectory(
        *(zeros[:0], np.zeros_like(turn), live.sum(-1, keepdims=True)),
        logp=-rng.random(turn.shape, np.float32) * (turn >= 0),
        turn=turn,
        rewards=rng.random(live.shape, np.float32) * live,
        success=np.arange(count) % 2 == 0,
        end=zeros,
        task=zeros,
        truncated_turns=zeros,
        metrics={"made_up": rng.random(count, np.float32)},
        states=np.where(live, rng.integers(3, size=live.shape), -1),
    )
