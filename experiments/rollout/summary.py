"""What came of a batch of episodes, whoever played them, and that as metrics."""

from typing import NamedTuple

import jax
import numpy as np

from turnax.algos.trajectory import End, Host, Trajectory

Metrics = dict[str, float | None]
_MANY_TRUNCATED = 0.25  # of the turns


class Outcomes(NamedTuple):
    """`[tasks, samples]` arrays, with NaN for what an episode did not report."""

    success: Host
    end: Host
    turns: Host
    output_tokens: Host
    input_tokens: Host  # the whole context of each turn, as an API would count it
    seconds: Host
    truncated_turns: Host
    metrics: dict[str, Host]

    @property
    def valid(self) -> Host:
        return np.asarray(self.end != End.ENV_ERROR)

    def grouped(self, samples: int) -> "Outcomes":
        result: Outcomes = jax.tree.map(lambda x: x.reshape(-1, samples), self)
        return result

    def take(self, tasks: Host) -> "Outcomes":
        result: Outcomes = jax.tree.map(lambda x: x[tasks], self)
        return result

    def without_reward(self) -> "Outcomes":
        kept = {name: x for name, x in self.metrics.items() if not name.startswith("reward/")}
        return self._replace(metrics=kept)


def outcomes_of(episodes: Trajectory, samples: int) -> Outcomes:
    sampled = episodes.turn >= 0
    opens_turn = sampled & (np.diff(episodes.turn, prepend=-1) != 0)
    context = len(episodes.prefix) + np.arange(sampled.shape[1]) % episodes.row_width
    untimed = np.full(len(sampled), np.nan)
    counts = episodes.num_turns, sampled.sum(-1), opens_turn @ context, untimed
    rest = episodes.truncated_turns, episodes.metrics
    return Outcomes(episodes.success, episodes.end, *counts, *rest).grouped(samples)


def mean(values: Host) -> float | None:
    """Of the values that are numbers, or None if none is."""
    values = np.asarray(values, np.float64)
    values = values[~np.isnan(values)]
    return float(values.mean()) if values.size else None


def summarise(outcomes: Outcomes) -> Metrics:
    valid = outcomes.valid
    turns = int(outcomes.turns[valid].sum())
    return {
        "success": mean(outcomes.success[valid]),
        "turns/mean": mean(outcomes.turns[valid]),
        "tokens/mean": mean(outcomes.output_tokens[valid]),
        "truncated_turns": int(outcomes.truncated_turns[valid].sum()) / turns if turns else None,
        **{f"end/{end.name.lower()}": mean(outcomes.end == end) for end in End},
        **{f"metrics/{name}": mean(values[valid]) for name, values in outcomes.metrics.items()},
    }


def truncation_note(share: float | None) -> str | None:
    """What to say if many turns were cut short."""
    if share is None or share < _MANY_TRUNCATED:
        return None
    return (
        f"{share:.0%} of the turns were cut short by a token limit, and played as far as they "
        "got. If the agent needs more room, raise rollout.turn_tokens."
    )


def prefixed(section: str, metrics: Metrics) -> Metrics:
    return {f"{section}/{name}": value for name, value in metrics.items()}
