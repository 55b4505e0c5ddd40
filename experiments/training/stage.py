"""What the training loop asks of a stage, and what stages have in common."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, Protocol, Self, TypeVar

import jax
import numpy as np

from turnax.algos.objectives import Objective
from turnax.algos.policy.transformer import Variables
from turnax.algos.update import Optimizer, TrainState
from turnax.experiments.config.schema import OptimizerConfig
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.metrics import Metrics, mean
from turnax.experiments.inference.scoring import Rows
from turnax.experiments.runs.episodes import EpisodeGroups
from turnax.experiments.training.context import TrainContext

_log = logging.getLogger(__name__)

# By stage, for the tiny policy, for LoRA and for all the weights of a pretrained model.
_LEARNING_RATES = {
    "sft": (5e-3, 1e-3, 1e-4),
    "judge": (2e-3, 5e-4, 5e-5),
    "preference": (5e-4, 5e-5, 5e-6),
    "rl": (1e-3, 5e-5, 5e-6),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageState:
    """All that one step hands to the next."""

    train: TrainState
    checksum: int | None = None  # of the files that the stage reads, which must not change
    groups: EpisodeGroups | None = None  # of the latest step, for the report

    def arrays(self) -> dict[str, Any]:
        """What a checkpoint keeps besides `train`, under the stored format's names."""
        return {} if self.checksum is None else {"files": np.asarray(self.checksum, np.int64)}

    def array_shapes(self) -> dict[str, Any]:
        """Returns arrays like those of a checkpoint. An empty one stands for any length."""
        return self.arrays()

    def weights(self) -> Any:
        """All that it keeps on the devices."""
        return self.train

    def restored(self, arrays: dict[str, Any], stage: str) -> Self:
        if arrays.get("files") != self.checksum:
            what = "rl.judge or rl.teacher" if stage == "rl" else f"the {stage} stage's data"
            raise UserError(f"{what} has changed since this run began with it")
        return self


State = TypeVar("State", bound=StageState)


class Stage(Protocol[State]):
    """Its constructor raises every error that can be known before training starts."""

    needs_reference: bool

    def init(self, train: TrainState, reference: Variables | None) -> State:
        """Gets ready, on a resume too, and gives the state of step 0.

        `reference` is the policy as it was at step 0.
        """

    def step(self, state: State, step: int) -> tuple[State, Metrics]:
        """Step 1, 2 and so on. All its randomness comes from the seed and the step."""


def default_learning_rate(stage: str, is_tiny: bool, lora_rank: int) -> float:
    return _LEARNING_RATES[stage][0 if is_tiny else 1 if lora_rank else 2]


def optimizer_at(context: TrainContext, stage: str, step: int, mastered: float = 0.0) -> Optimizer:
    """`mastered` is the share of pairs in an RL batch's groups that have nothing left to teach.

    Adam takes a full step however few groups its gradient comes from, and a full step on one
    group's noise can undo what has been learned. So the default rate falls once most are mastered.
    """
    config: OptimizerConfig = getattr(context.config, stage)
    model = context.model
    full = default_learning_rate(stage, model.is_tiny, model.arch.lora_rank)
    default = full * min(max(5 * (1 - mastered), 0.1), 1.0)
    rate = (config.learning_rate or default) * min(step / max(config.warmup_steps, 1), 1.0)
    if config.schedule == "linear":
        rate *= max(1 - (step - 1) / context.config.plan[stage], 0)
    # By default, a step can move a value by about a tenth. The head follows the policy's schedule.
    head_rate = context.config.rl.value_learning_rate or 0.1 / model.arch.width
    settings = config.weight_decay, config.max_grad_norm, config.b1, config.b2
    return Optimizer(rate, *settings, value_head_factor=head_rate / (config.learning_rate or full))


def offline_update(
    context: TrainContext, state: StageState, rows: Rows, objective: Objective, at: tuple[str, int]
) -> tuple[StageState, Metrics]:
    """The step of a stage that makes one update on fixed examples."""
    optimizer = optimizer_at(context, *at)
    train, update = context.learner.update(state.train, rows, objective, optimizer)
    return dataclasses.replace(state, train=train), summarise_updates([update], optimizer)


def fresh_optimizer_state(trained: Variables) -> Any:
    """Not compiled as a whole, which would lose each weight's sharding."""
    return Optimizer(0.0).transformation().init(trained)


def copy_weights(variables: Variables) -> Variables:
    """Updates reuse the memory of their weights, so whatever must outlive one is a copy."""
    return dict(jax.tree.map(lambda x: jax.device_put(x, x.sharding, may_alias=False), variables))


def check_divides(rows: int, what: str, context: TrainContext) -> None:
    if rows % (devices := context.learner.num_devices):
        raise UserError(f"{devices} devices do not divide a batch of {rows} ({what})")


def budget_metrics(episodes: int, tokens: int) -> Metrics:
    """What the policy has sampled in a stage so far, evaluations aside."""
    return {"rollout/episodes": episodes, "rollout/sampled_tokens": tokens}


def summarise_updates(updates: Sequence[dict[str, float]], optimizer: Optimizer) -> Metrics:
    metrics: Metrics = {"train/learning_rate": optimizer.learning_rate}
    for name in updates[0]:
        values = np.array([update[name] for update in updates])
        if name.endswith(("_min", "_max")):
            values = values.min() if name.endswith("_min") else values.max()
        metrics[name if "/" in name else f"train/{name}"] = mean(np.atleast_1d(values))
    del metrics["train/skipped"]
    metrics["train/skipped_updates"] = skipped = int(sum(update["skipped"] for update in updates))
    if skipped:
        _log.warning("skipped %d of %d updates: the gradient is not finite", skipped, len(updates))
    return metrics
