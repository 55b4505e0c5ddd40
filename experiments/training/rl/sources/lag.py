"""`rl.lag=N`: the episodes of N steps on are sampled while this step's update runs.

They come from the weights before that update, whichever of the two ends first, so a run repeats.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from turnax.algos.credit import Figures
from turnax.algos.keys import subkey
from turnax.algos.minibatches import Updates
from turnax.algos.step import Draw, Parts, RLState, Source, draw_batch, learn
from turnax.algos.trajectory import Trajectory
from turnax.experiments.config.schema import Config
from turnax.experiments.core import hosts
from turnax.experiments.core.placement import gathered
from turnax.experiments.inference.programs import unstack_layers
from turnax.experiments.training.rl.groups import GroupPlayer, step_key
from turnax.experiments.training.rl.sources.selector import TaskSelector
from turnax.experiments.training.stage import copy_weights

# Up to format 2, a checkpoint had a list of the other fields.
_NEWER_FIELDS = "loss_mask", "group", "verified"


class Pending(NamedTuple):
    """A batch that has been sampled ahead."""

    step: int
    episodes: Trajectory
    figures: Figures


def with_lag(source: Source, score: Callable[[Trajectory], Trajectory]) -> Source:
    """Gives the episodes that were sampled ahead for this step, if there are any."""

    def draw(parts: Parts, state: RLState, key: jax.Array) -> tuple[RLState, Draw]:
        pending = _decode_pending(state, parts.curriculum.group_size)
        if not pending or pending[0].step != state.step:
            return source(parts, state, key)
        due, *later = pending
        state = state.replace(memory=state.memory | {"pending": encode_pending(later)})
        from_memory = parts.replace(roll_out=lambda *_: score(due.episodes))
        state, drawn = draw_batch(from_memory, state, key)
        return state, drawn._replace(figures=drawn.figures | due.figures)

    return draw


@dataclasses.dataclass
class SampleAhead:
    """Learns on another thread, since a user's reward function may need the main one."""

    config: Config
    groups: GroupPlayer
    selector: TaskSelector | None

    def __call__(
        self, parts: Parts, state: RLState, draw: Draw, key: jax.Array
    ) -> tuple[RLState, Updates]:
        """The last step samples ahead too, so that more steps extend a run exactly."""
        pending = _decode_pending(state, parts.curriculum.group_size)
        steps = self._steps_to_sample(int(state.step))[len(pending) :]
        if not steps:
            return learn(parts, state, draw, key)
        memory = state.memory
        plans = []
        for step in steps:
            memory, *plan = self._plan(parts, state.replace(memory=memory), step)
            plans.append(plan)

        # Whole on each device: two threads that both wait for all the devices could deadlock.
        player = self.groups.player
        weights = state.train.frozen | copy_weights(state.train.policy)
        weights = gathered(unstack_layers(player.model.transformer, weights))
        with hosts.in_background(functools.partial(learn, parts, state, draw, key)) as learning:
            for step, (request, figures) in zip(steps, plans, strict=True):
                pending.append(Pending(step, player.roll_out(weights, request), figures))
        state, updates = learning.result()
        return state.replace(memory=memory | {"pending": encode_pending(pending)}), updates

    def _steps_to_sample(self, step: int) -> list[int]:
        """Lists the next `rl.lag` steps, up to any at which the tasks change."""
        config = self.config

        def keeps_tasks(later: int) -> bool:
            return not (config.evolution.proposals and config.rl.starts_phase(later))

        return list(itertools.takewhile(keeps_tasks, range(step + 1, step + 1 + config.rl.lag)))

    def _plan(self, parts: Parts, state: RLState, step: int) -> tuple[dict[str, Any], Any, Any]:
        """Chooses a later step's tasks. Returns the memory after that, a request and figures."""
        ahead, key = state.replace(step=np.int32(step)), step_key(self.config, step)
        figures: Figures = {}
        if self.selector:
            ahead, tasks, figures = self.selector.choose(ahead, key)
        else:
            tasks = parts.curriculum.select_tasks(state.curriculum, key)
        request = self.groups.request(ahead, tasks, subkey(key, "batch"))
        version = f"rl-{int(state.step) - 1}"
        return ahead.memory, dataclasses.replace(request, policy_version=version), figures


def encode_pending(pending: list[Pending]) -> np.ndarray:
    batches = [own._asdict() | {"episodes": own.episodes._asdict()} for own in pending]
    return np.frombuffer(hosts.encode({"batches": batches}), np.uint8)


def _decode_pending(state: RLState, group_size: int) -> list[Pending]:
    stored = hosts.decode(state.memory["pending"].tobytes())
    if "batches" not in stored:  # up to format 2 there was at most one, for the next step
        stored = {"batches": [stored | {"step": int(state.step)}] if stored["episodes"] else []}
    return [
        Pending(own["step"], _trajectory(own["episodes"], group_size), own.get("figures", {}))
        for own in stored["batches"]
    ]


def _trajectory(stored: dict[str, Any] | list[Any], group_size: int) -> Trajectory:
    if isinstance(stored, dict):
        return Trajectory(**stored)
    names = (name for name in Trajectory._fields if name not in _NEWER_FIELDS)
    fields = dict(zip(names, stored, strict=False))
    group = np.arange(len(fields["task"]), dtype=np.int32) // group_size
    return Trajectory(**fields, loss_mask=fields["turn"] >= 0, group=group)
