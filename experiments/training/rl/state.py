"""What one RL step hands to the next."""

import dataclasses
import json
from typing import Any, Self

import numpy as np

from turnax.algos.curriculum import CurriculumState
from turnax.algos.policy.transformer import Variables
from turnax.algos.policy.value_head import VALUE_HEAD
from turnax.algos.trajectory import Trajectory
from turnax.experiments.training.stage import StageState

Evolved = dict[int, Any]  # tasks, by the index of the one that each replaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class RLState(StageState):
    curriculum: CurriculumState
    sampled: tuple[int, int] = (0, 0)  # episodes and tokens, since the stage began
    # The weights that the KL term is to: the stage's first, or an anchor that moves.
    reference: Variables | None = None
    anchor: Variables | None = None
    # Each of these is None unless its hook is on.
    evolved: Evolved | None = None
    replay: dict[str, np.ndarray] | None = None
    selector: np.ndarray | None = None  # the state of a user's task selector, as bytes
    pending: np.ndarray | None = None  # the next step's episodes under `rl.lag`, as bytes

    def having_sampled(self, episodes: Trajectory) -> Self:
        count, tokens = len(episodes.task), int((episodes.turn >= 0).sum())
        return dataclasses.replace(
            self, sampled=(self.sampled[0] + count, self.sampled[1] + tokens)
        )

    def weights(self) -> Any:
        return self.train, self.reference, self.anchor

    def arrays(self) -> dict[str, Any]:
        arrays = {**self.curriculum._asdict(), "played": np.array(self.sampled, np.int64)}
        optional = {
            name: getattr(self, name) for name in ("anchor", "replay", "selector", "pending")
        }
        optional[VALUE_HEAD] = self.train.trained.get(VALUE_HEAD)  # which is no part of the policy
        arrays |= {name: value for name, value in optional.items() if value is not None}
        if self.evolved is not None:
            text = json.dumps(sorted(self.evolved.items()))
            arrays["evolved"] = np.frombuffer(text.encode(), np.uint8)
        return super().arrays() | arrays

    def array_shapes(self) -> dict[str, Any]:
        """The replay buffer is as wide as `rollout.max_tokens` was, whose default may change."""
        if self.replay is None:
            return self.arrays()
        narrow = {name: self.replay[name][:, :0] for name in ("tokens", "turn")}
        return self.arrays() | {"replay": self.replay | narrow}

    def restored(self, arrays: dict[str, Any], stage: str) -> Self:
        head = {VALUE_HEAD: arrays[VALUE_HEAD]} if VALUE_HEAD in arrays else {}
        return dataclasses.replace(
            super().restored(arrays, stage),
            train=self.train._replace(trained=self.train.trained | head),
            pending=arrays.get("pending"),
            selector=arrays.get("selector"),
            curriculum=CurriculumState(arrays["passes"], arrays["trials"]),
            sampled=tuple(arrays["played"].tolist()),
            anchor=arrays.get("anchor"),
            evolved=dict(json.loads(arrays["evolved"].tobytes())) if "evolved" in arrays else None,
            replay=arrays.get("replay"),
        )
