"""What came of a batch of episodes, whoever acted in them, and that as metrics."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from turnax.algos.trajectory import ERRORS, End, Trajectory, has_success
from turnax.experiments.core.metrics import Metrics, mean
from turnax.experiments.tasks.episode import Episode


class Outcomes(NamedTuple):
    """`[tasks, samples]` arrays, with NaN for what an episode did not report."""

    success: np.ndarray
    end: np.ndarray
    turns: np.ndarray
    output_tokens: np.ndarray
    input_tokens: np.ndarray  # the whole context of each turn, as an API would count it
    seconds: np.ndarray
    truncated_turns: np.ndarray
    metrics: dict[str, np.ndarray]
    has_verdict: np.ndarray
    total_reward: np.ndarray
    out_of_room_turns: np.ndarray  # those of the truncated turns that filled their context

    @property
    def has_success(self) -> bool:
        return has_success(self.has_verdict, self.success, self.end)

    @property
    def valid(self) -> np.ndarray:
        return np.asarray(self.end != End.ENV_ERROR)

    @property
    def lost(self) -> np.ndarray:
        return np.isin(self.end, ERRORS)

    @property
    def counted(self) -> np.ndarray:
        """Which episodes are in the success rate, or in the mean return if there is no success."""
        if not self.has_success:
            return self.valid
        return np.asarray(self.valid | (self.has_verdict & (self.turns > 0)))

    def grouped(self, samples: int) -> "Outcomes":
        result: Outcomes = jax.tree.map(lambda x: x.reshape(-1, samples), self)
        return result

    def take(self, tasks: np.ndarray) -> "Outcomes":
        result: Outcomes = jax.tree.map(lambda x: x[tasks], self)
        return result

    def without_reward(self) -> "Outcomes":
        """Unless the reward is all that there is to measure."""
        if not self.has_success:
            return self
        kept = {name: x for name, x in self.metrics.items() if not name.startswith("reward/")}
        return self._replace(metrics=kept, total_reward=np.full(self.end.shape, np.nan))


def outcomes_of(episodes: Trajectory | Sequence[Episode], samples: int) -> Outcomes:
    if not isinstance(episodes, Trajectory):
        names = "success", "end", "output_tokens", "input_tokens", "seconds", "truncated_turns"
        columns = {
            name: np.array([getattr(e, name) for e in episodes])
            for name in (*names, "has_verdict", "total_reward", "out_of_room_turns")
        }
        turns = np.array([len(episode.rewards) for episode in episodes])
        return Outcomes(turns=turns, metrics=metric_columns(episodes), **columns).grouped(samples)
    sampled = episodes.turn >= 0
    opens_turn = sampled & (np.diff(episodes.turn, prepend=-1) != 0)
    context = len(episodes.prefix) + np.arange(sampled.shape[1]) % episodes.row_width
    untimed = np.full(len(sampled), np.nan)
    counts = episodes.num_turns, sampled.sum(-1), opens_turn @ context, untimed
    known = np.ones(len(sampled), bool) if episodes.has_verdict is None else episodes.has_verdict
    full_rows = (episodes.length == episodes.row_width).sum(-1)  # only a turn can fill one
    out_of_room: np.ndarray = np.minimum(full_rows, episodes.truncated_turns)
    rest = episodes.truncated_turns, episodes.metrics, known, episodes.returns
    return Outcomes(episodes.success, episodes.end, *counts, *rest, out_of_room).grouped(samples)


def metric_columns(episodes: Sequence[Episode]) -> dict[str, np.ndarray]:
    names = sorted({name for episode in episodes for name in episode.metrics})
    return {
        name: np.array([e.metrics.get(name, np.nan) for e in episodes], np.float32)
        for name in names
    }


def summarise(outcomes: Outcomes) -> Metrics:
    """Each of these is logged under `rollout/` for training, and `eval/` for evaluation."""
    valid = outcomes.valid
    turns = int(outcomes.turns[valid].sum())
    return {
        **({"success": mean(outcomes.success[outcomes.counted])} if outcomes.has_success else {}),
        "turns/mean": mean(outcomes.turns[valid]),
        "tokens/mean": mean(outcomes.output_tokens[valid]),
        "truncated_turns": int(outcomes.truncated_turns[valid].sum()) / turns if turns else None,
        "out_of_room_turns": outcomes.out_of_room_turns[valid].sum().item() / turns
        if turns
        else None,
        **{f"end/{end.name.lower()}": mean(outcomes.end == end) for end in End},
        **{f"metrics/{name}": mean(values[valid]) for name, values in outcomes.metrics.items()},
    }
