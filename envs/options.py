"""Settings that several environments take in a config's `env` section."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, StrictBool, model_validator
from pydantic.dataclasses import dataclass

from turnax.envs import rewards

RULES = ConfigDict(extra="forbid", allow_inf_nan=False)
_Step = Annotated[int, Field(strict=True, ge=0, lt=2**24)]
_Weight = Annotated[float, Field(strict=True, ge=0)]


@dataclass(frozen=True, kw_only=True, config=RULES)
class CostOptions:
    call_bonus: _Weight = 0.0
    turn_cost: _Weight = 0.0

    def with_costs(self, reward: rewards.Reward, max_turns: int) -> rewards.Reward:
        if not (self.call_bonus or self.turn_cost):
            return reward

        def score(events: rewards.Events) -> rewards.Score:
            value, metrics = reward(events)
            costs = self.turn_cost * events.turns - self.call_bonus * events.calls
            return rewards.Score(value - costs, metrics | {"costs": costs})

        return rewards.Reward(score, reward.minimum - self.turn_cost * max_turns)


@dataclass(frozen=True, kw_only=True, config=RULES)
class RewardOptions(CostOptions):
    reward: Literal["exact", "dense", "scheduled", "blended"] = "exact"
    dense_until: _Step = 20
    binary_from: _Step = 80
    process: _Weight = 0.0  # of each process term
    gates: StrictBool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dense_until >= self.binary_from:
            raise ValueError(
                f"dense_until ({self.dense_until}) must be below binary_from ({self.binary_from})"
            )
        return self

    def chosen_reward(self, max_turns: int) -> rewards.Reward:
        reward = {
            "exact": rewards.exact_match,
            "dense": rewards.field_credit,
            "scheduled": rewards.dense_to_binary(self.dense_until, self.binary_from),
            "blended": rewards.blended,
        }[self.reward]
        if self.process:
            reward = rewards.with_process(reward, weight=self.process)
        reward = self.with_costs(reward, max_turns)
        return rewards.gated(reward) if self.gates else reward


@dataclass(frozen=True, kw_only=True, config=RULES)
class GradedOptions(RewardOptions):
    difficulty: Annotated[int, Field(strict=True, ge=0, le=2)] | None = None  # None: every grade
