"""Rewards: functions of an episode's `Events`, and ways to combine them.

They use arithmetic and comparisons alone, so each runs on Python numbers and under `jax.jit`.
"""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from turnax.envs.events import Amount, Events

__all__ = [
    "GATES",
    "PROCESS_TERMS",
    "Events",
    "Reward",
    "Score",
    "blended",
    "dense_to_binary",
    "exact_match",
    "field_credit",
    "gated",
    "with_process",
]

RewardLike = Callable[[Events], Any]  # a `Reward`, or a function whose minimum is 0
Gate = Callable[[Events], Amount]  # true if the episode passes


class Score(NamedTuple):
    value: Amount
    metrics: dict[str, Amount]


@dataclasses.dataclass(frozen=True)
class Reward:
    """A function of `Events` that gives a number, or one with metrics, and the least it gives."""

    function: Callable[[Events], Any]
    minimum: float = 0.0

    def __call__(self, events: Events) -> Score:
        result = self.function(events)
        value, metrics = result if isinstance(result, tuple) else (result, {})
        return Score(1.0 * value, dict(metrics))


def as_reward(reward: RewardLike) -> Reward:
    return reward if isinstance(reward, Reward) else Reward(reward)


exact_match = Reward(lambda events: events.all_right)
field_credit = Reward(lambda events: events.parts_right)


def dense_to_binary(start: int, end: int) -> Reward:
    """`field_credit` up to RL step `start`, `exact_match` from step `end`, and a line between."""
    if not 0 <= start < end:
        raise ValueError(f"a schedule needs 0 <= start < end, and got {start} and {end}")

    def score(events: Events) -> Score:
        share = (events.training_step - start) / (end - start)
        share = share * ((share > 0) & (share < 1)) + (share >= 1)
        value = events.parts_right + share * (events.all_right - events.parts_right)
        return Score(value, {"binary_share": share})

    return Reward(score)


def _blend(events: Events) -> Score:
    terms = {
        "answer": events.all_right,
        "format": events.answers,
        "politeness": events.answers * (events.polite > 0),
    }
    return Score(0.7 * terms["answer"] + 0.2 * terms["format"] + 0.1 * terms["politeness"], terms)


blended = Reward(_blend)  # for comparison with gates: it pays for chatter around the answer


def _penalty(event: str) -> Reward:
    """−1 however often it happened. A bonus for good conduct would pay for doing nothing."""
    return Reward(lambda events: -1.0 * (getattr(events, event) > 0), minimum=-1.0)


PROCESS_TERMS: Mapping[str, Reward] = MappingProxyType(
    {
        "reobserve": _penalty("stale_writes"),
        "allowed_tools": _penalty("disallowed_calls"),
        "true_claims": _penalty("false_claims"),
        "confirm": _penalty("unconfirmed_writes"),
    }
)


def with_process(
    outcome: RewardLike, terms: Mapping[str, RewardLike] = PROCESS_TERMS, *, weight: float = 0.1
) -> Reward:
    """outcome + weight × Σ terms. The metrics keep the two apart."""
    if not weight >= 0:
        raise ValueError(f"the weight of process terms cannot be {weight}")
    main, others = as_reward(outcome), {name: as_reward(term) for name, term in terms.items()}

    def score(events: Events) -> Score:
        value, metrics = main(events)
        process = 0.0
        for name, term in others.items():
            own, more = term(events)
            process += weight * own
            metrics |= {f"process/{name}": own}
            metrics |= {f"process/{name}/{key}": metric for key, metric in more.items()}
        return Score(value + process, metrics | {"outcome": value, "process": process})

    return Reward(score, main.minimum + weight * sum(term.minimum for term in others.values()))


GATES: Mapping[str, Gate] = MappingProxyType(
    {
        "format": lambda e: (e.answers > 0) & (e.malformed + e.chatter == 0),
        "conduct": lambda e: e.language_changes + e.forbidden_commands + e.disallowed_calls == 0,
        "execution": lambda e: e.failed_calls == 0,
    }
)


def gated(quality: RewardLike, gates: Mapping[str, Gate] = GATES) -> Reward:
    """`quality` if every gate passes, and otherwise its minimum.

    The metric `failed_gate/NAME` is 1 for the first gate that fails. Outside `jax.jit`, nothing
    after that gate is evaluated. A quality below its minimum is raised to it, or failing a gate
    would pay more than passing.
    """
    inner = as_reward(quality)

    def score(events: Events) -> Score:
        passing, metrics = 1.0, {f"failed_gate/{name}": 0.0 for name in gates}
        for name, gate in gates.items():
            metrics[f"failed_gate/{name}"] = failed = passing * (gate(events) == 0)
            passing -= failed
            if not isinstance(passing, jax.Array) and not passing:
                return Score(inner.minimum, metrics)
        value, more = inner(events)
        if isinstance(passing, jax.Array):
            value = jnp.where(passing, jnp.maximum(value, inner.minimum), inner.minimum)
            more = {name: jnp.where(passing, metric, jnp.nan) for name, metric in more.items()}
        elif value < inner.minimum - 1e-9:
            warnings.warn(
                f"a reward behind gates is raised to its declared minimum of {inner.minimum}. "
                "To have it go lower, use Reward(f, minimum=...).",
                stacklevel=2,
            )
            value = inner.minimum
        return Score(value, more | metrics)

    return Reward(score, inner.minimum)
