"""What one RL step hands to the next, and the rollouts that add to its budget."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from turnax.algos.curriculum import CurriculumState
from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Trajectory
from turnax.experiments.core import seeding
from turnax.experiments.rollout.request import RolloutRequest
from turnax.experiments.training.context import TrainContext
from turnax.experiments.training.stage import StageState

Evolved = dict[int, Any]  # tasks, by the index of the one that each replaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class RLState(StageState):
    curriculum: CurriculumState
    budget: tuple[int, int] = (0, 0)  # the episodes and tokens sampled since the stage began
    # The weights that the KL term is to: the stage's first, or an anchor that moves.
    reference: Variables | None = None
    anchor: Variables | None = None
    # Each of these is None unless its hook is on.
    evolved: Evolved | None = None
    replay: dict[str, np.ndarray] | None = None

    def arrays(self) -> dict[str, Any]:
        arrays = {**self.curriculum._asdict(), "played": np.array(self.budget, np.int64)}
        arrays |= {name: x for name in ("anchor", "replay") if (x := getattr(self, name))}
        if self.evolved is not None:
            text = json.dumps(sorted(self.evolved.items()))
            arrays["evolved"] = np.frombuffer(text.encode(), np.uint8)
        return super().arrays() | arrays

    def restored(self, arrays: dict[str, Any], stage: str) -> Self:
        return dataclasses.replace(
            super().restored(arrays, stage),
            curriculum=CurriculumState(arrays["passes"], arrays["trials"]),
            budget=tuple(arrays["played"].tolist()),
            anchor=arrays.get("anchor"),
            evolved=dict(json.loads(arrays["evolved"].tobytes())) if "evolved" in arrays else None,
            replay=arrays.get("replay"),
        )


def roll_out(
    context: TrainContext,
    state: RLState,
    tasks: np.ndarray,
    step: int,
    seed: seeding.Seed,
    proposals: Sequence[Any] = (),
) -> tuple[RLState, Trajectory]:
    """A group on each task, counted in the budget. Any `proposals` stand in for those tasks."""
    config = context.config.rl
    request = RolloutRequest(
        *("train", tasks, config.group_size, config.temperature, seed, step),
        policy_version=f"rl-{step - 1}",
        may_all_fail=bool(proposals),
        contents=proposals or [(state.evolved or {}).get(task) for task in tasks.tolist()],
    )
    episodes = context.rollouts(state.train.variables, request)
    budget = state.budget[0] + len(episodes.task), state.budget[1] + int((episodes.turn >= 0).sum())
    return dataclasses.replace(state, budget=budget), episodes
