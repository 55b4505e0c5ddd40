"""The points at which optional features attach to the RL step. `RLStage` lists those in use."""

import functools
from collections.abc import Callable

from turnax.experiments.config.schema import RLConfig
from turnax.experiments.core.metrics import Metrics
from turnax.experiments.training.rl.batches import Batch
from turnax.experiments.training.rl.state import RLState

Update = Callable[[RLState], tuple[RLState, Metrics]]


class Hook:
    """A feature overrides the points that it needs, and keeps its own data in the state."""

    def init(self, state: RLState) -> RLState:
        return state

    def before_rollout(self, state: RLState, step: int) -> tuple[RLState, Metrics]:
        return state, {}

    def after_rollout(self, state: RLState, batch: Batch, step: int) -> tuple[RLState, Batch]:
        return state, batch

    def before_update(
        self, state: RLState, batch: Batch, step: int
    ) -> tuple[RLState, Batch, Metrics]:
        return state, batch, {}

    def around_update(self, step: int, update: Update, state: RLState) -> tuple[RLState, Metrics]:
        return update(state)


class Hooks(list[Hook]):
    """Calls each in turn."""

    def init(self, state: RLState) -> RLState:
        return functools.reduce(lambda state, hook: hook.init(state), self, state)

    def before_rollout(self, state: RLState, step: int) -> tuple[RLState, Metrics]:
        metrics: Metrics = {}
        for hook in self:
            state, more = hook.before_rollout(state, step)
            metrics |= more
        return state, metrics

    def after_rollout(self, state: RLState, batch: Batch, step: int) -> tuple[RLState, Batch]:
        for hook in self:
            state, batch = hook.after_rollout(state, batch, step)
        return state, batch

    def before_update(
        self, state: RLState, batch: Batch, step: int
    ) -> tuple[RLState, Batch, Metrics]:
        metrics: Metrics = {}
        for hook in self:
            state, batch, more = hook.before_update(state, batch, step)
            metrics |= more
        return state, batch, metrics

    def around_update(self, step: int, update: Update, state: RLState) -> tuple[RLState, Metrics]:
        for hook in self:
            update = functools.partial(hook.around_update, step, update)
        return update(state)


def starts_phase(config: RLConfig, step: int) -> bool:
    return step > 1 and (step - 1) % config.phase_steps == 0
