"""Plays the groups of an RL step on the host."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from turnax.algos.keys import subkey
from turnax.algos.step import RLState
from turnax.algos.trajectory import Trajectory
from turnax.experiments.config.parts import Part
from turnax.experiments.config.schema import Config
from turnax.experiments.core.errors import UserError
from turnax.experiments.rollout.request import RolloutRequest, named_key
from turnax.experiments.training.parts import top_tokens_of
from turnax.experiments.training.player import Player
from turnax.experiments.training.rl.verdicts import VerdictCheck

REPLACED_TASKS = "evolved"  # in a state's memory: new tasks, by the index that each takes over


def run_key(config: Config) -> jax.Array:
    return named_key((config.seed, "rl"))


def step_key(config: Config, step: int) -> jax.Array:
    return subkey(run_key(config), step)


class GroupPlayer:
    def __init__(self, config: Config, player: Player, advantage: Part) -> None:
        self.player = player
        self._rl = config.rl
        self._with_states = advantage.takes("states")
        self._top_tokens = top_tokens_of(config)
        self._check_verdicts = VerdictCheck(config, player.source)

    def __call__(self, state: RLState, tasks: ArrayLike, key: jax.Array) -> Trajectory:
        """Is the step's `roll_out`, and gives the rewards that it trains on."""
        request = self.request(state, tasks, key)
        return self.score(self.player.roll_out(state.train.variables, request))

    def score(self, episodes: Trajectory) -> Trajectory:
        scored = self.player.score(episodes)
        self._check_verdicts(scored)
        return scored

    def request(
        self, state: RLState, tasks: ArrayLike, key: jax.Array, proposals: Sequence[Any] = ()
    ) -> RolloutRequest:
        """Any `proposals` are new tasks, which stand in for those at these indices."""
        tasks, count = np.asarray(tasks), self.player.num_tasks("train")
        is_list = tasks.ndim == 1 and tasks.size and tasks.dtype.kind in "iu"
        if not (is_list and 0 <= tasks.min() <= tasks.max() < count):
            raise UserError(f"tasks must be a list of whole numbers from 0 to {count - 1}")
        replaced = state.memory.get(REPLACED_TASKS, {})
        return RolloutRequest(
            split="train",
            tasks=tasks,
            group_size=self._rl.group_size,
            temperature=self._rl.temperature,
            seed=key,
            step=int(state.step),
            policy_version=f"rl-{state.step - 1}",
            with_states=self._with_states,
            top_tokens=self._top_tokens,
            may_all_fail=bool(proposals),
            task_overrides=proposals or [replaced.get(task) for task in tasks.tolist()],
        )
