"""Seeded faults in tool calls."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator
from pydantic.dataclasses import dataclass

from turnax.envs.options import RULES

Fault = Literal["empty", "timeout", "permission", "stale"]
_Chance = Annotated[float, Field(strict=True, ge=0, le=1)]


@dataclass(frozen=True, kw_only=True, config=RULES)
class Faults:
    """The chance of each, in each call."""

    empty: _Chance = 0.0  # a read finds nothing
    timeout: _Chance = 0.0  # no result, though half of such writes take effect
    permission: _Chance = 0.0  # the tool is denied for the rest of the episode
    stale: _Chance = 0.0  # a read sees the world as it was before the last write

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.empty + self.timeout + self.permission + self.stale > 1 + 1e-9:
            raise ValueError("the chances add up to more than 1")
        return self

    def draw(self, rng: np.random.Generator) -> Fault | None:
        kinds: list[Fault | None] = ["empty", "timeout", "permission", "stale", None]
        edges = np.cumsum([self.empty, self.timeout, self.permission, self.stale])
        return kinds[int(np.searchsorted(edges, rng.random(), side="right"))]
