"""Objectives: what an update minimises, as a function of the model's scores of the trained tokens.

An objective is a pytree. Its numbers are leaves, so changing one does not compile again.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import struct

from turnax.algos.arrays import Array
from turnax.algos.logprobs import Scores
from turnax.algos.losses import (
    KLEstimator,
    importance_ratio,
    kl_penalty,
    truncated_importance_weight,
    value_loss,
)
from turnax.algos.policy.details import ROUTES, TOP_LOGP, Details
from turnax.algos.reductions import Ratio, token_mean

# Values and the mask of those that count. A name that ends in `_max` or `_min` is reduced that way
# over the whole batch, and any other by its mean.
Measurements = dict[str, tuple[jax.Array, jax.Array]]


class Targets(NamedTuple):
    """What an objective knows about each token. An episode is one row here, even if split."""

    turn: jax.Array  # −1 where the token is not trained
    old_logp: jax.Array | None = None  # the trainer's, under the weights that sampled
    sampler_logp: jax.Array | None = None  # what the sampler reported
    advantages: jax.Array | None = None
    ref_logp: Array | None = None
    old_values: jax.Array | None = None
    returns: jax.Array | None = None  # what the value head learns
    monitored: jax.Array | None = None  # where `monitor.token` stands, to measure its clipping
    details: Details | None = None  # what else the sampler reported

    @property
    def mask(self) -> jax.Array:
        return self.turn >= 0

    def for_scoring(self) -> "Targets":
        """Keeps only what decides the log-probs."""
        routes = {name: x for name, x in (self.details or {}).items() if name == ROUTES}
        return Targets(self.turn, details=routes or None)


class Objective(Protocol):
    rows_per_example: ClassVar[int]  # how many neighbouring rows one term of the loss reads

    @property
    def trains_entropy(self) -> bool:
        """Whether the loss needs the gradient of the entropy."""

    @property
    def sums_over_tokens(self) -> bool:
        """Whether each token adds a term of its own to the total, whatever the others' scores."""

    def loss(self, scores: Scores, targets: Targets) -> Ratio:
        """These rows' part of the loss's total and of its count. The count ignores `scores`."""

    def measure(self, scores: Scores, targets: Targets) -> Measurements:
        """What to log."""


@struct.dataclass
class Likelihood:
    """Supervised fine-tuning: the mean of −x over the agent's tokens."""

    rows_per_example: ClassVar[int] = 1
    trains_entropy: ClassVar[bool] = False
    sums_over_tokens: ClassVar[bool] = True

    def loss(self, scores: Scores, targets: Targets) -> Ratio:
        return token_mean(-scores.logp, targets.mask)

    def measure(self, scores: Scores, targets: Targets) -> Measurements:
        return {}


class PolicyGradient(struct.PyTreeNode):
    """A per-token loss, optional terms for KL, entropy and the critic, and a reduction."""

    rows_per_example: ClassVar[int] = 1

    # Each takes its inputs by name, and gives its result and a dictionary of its own metrics. They
    # are `jax.tree_util.Partial`s that hold their settings.
    token_loss: Callable[..., tuple[jax.Array, dict[str, Any]]]
    reduction: Callable[..., tuple[Ratio, dict[str, Any]]]
    kl_coef: float = 0.0
    kl_estimator: KLEstimator = struct.field(pytree_node=False, default="k2")
    entropy_coef: float = 0.0
    trains_entropy: bool = struct.field(pytree_node=False, default=False)
    sums_over_tokens: bool = struct.field(pytree_node=False, default=False)
    importance_cap: float | None = None  # None trusts the sampler
    value_coef: float = 0.5
    value_clip: float | None = 0.2
    # The weights are still those that sampled, so `logp` itself is the old log-prob.
    on_policy: bool = False
    # Whether a token without a gradient is a clipped one. A loss with other terms breaks that.
    measures_clipping: bool = struct.field(pytree_node=False, default=True)

    def loss(self, scores: Scores, targets: Targets) -> Ratio:
        return self.reduction(per_token=self._per_token(scores, targets), mask=targets.mask)[0]

    def measure(self, scores: Scores, targets: Targets) -> Measurements:
        logp, old_logp = scores.logp, self._old_logp(scores, targets)
        ratio = importance_ratio(logp, old_logp)
        values = {"ratio_min": ratio, "ratio_max": ratio}
        if targets.sampler_logp is not None:
            values["sampler_kl"] = kl_penalty(targets.sampler_logp, logp, estimator="k3")
            values["logp_gap"] = values["logp_gap_max"] = jnp.abs(logp - targets.sampler_logp)
        if targets.ref_logp is not None:
            values["kl"] = kl_penalty(logp, targets.ref_logp, estimator="k3")
        if self.importance_cap is not None:
            values["importance_weight"] = weight = self._importance_weight(scores, targets)
            values["importance_capped_frac"] = weight >= self.importance_cap
        if scores.value is not None:
            values["value_loss"] = self._value_loss(scores, targets)
        reduced = self.reduction(per_token=self._per_token(scores, targets), mask=targets.mask)
        values |= _spread("loss", self._policy_loss(scores, targets)[1], logp)
        values |= _spread("reduction", reduced[1], logp)
        measured = {name: (value, targets.mask) for name, value in values.items()}

        def total(logp: jax.Array) -> jax.Array:
            return self._policy_loss(scores._replace(logp=logp), targets)[0].sum(where=targets.mask)

        clipped = (jax.grad(total)(logp) == 0) & (targets.advantages != 0)
        counted = targets.mask & self.measures_clipping  # a mean over no tokens is logged as null
        measured["clip_frac"] = clipped, counted
        if targets.monitored is not None:
            rewarded = counted & targets.monitored & (jnp.asarray(targets.advantages) > 0)
            measured["train/token/clip_frac"] = clipped, rewarded
        return measured

    def _per_token(self, scores: Scores, targets: Targets) -> jax.Array:
        loss = self._policy_loss(scores, targets)[0]
        if self.importance_cap is not None:
            loss *= self._importance_weight(scores, targets)
        if targets.ref_logp is not None:
            kl = kl_penalty(scores.logp, targets.ref_logp, estimator=self.kl_estimator)
            loss += self.kl_coef * kl
        if self.trains_entropy:
            loss -= self.entropy_coef * scores.entropy
        if scores.value is not None:
            loss += self.value_coef * self._value_loss(scores, targets)
        return loss

    def _policy_loss(self, scores: Scores, targets: Targets) -> tuple[jax.Array, dict[str, Any]]:
        known = targets._asdict() | scores._asdict() | {"mask": targets.mask}
        known["sampler_top_logp"] = (targets.details or {}).get(TOP_LOGP)
        return self.token_loss(**known | {"old_logp": self._old_logp(scores, targets)})

    def _value_loss(self, scores: Scores, targets: Targets) -> jax.Array:
        arrays: Any = scores.value, targets.old_values, targets.returns
        return value_loss(*arrays, clip=self.value_clip)

    def _importance_weight(self, scores: Scores, targets: Targets) -> jax.Array:
        inputs: Any = self._old_logp(scores, targets), targets.sampler_logp, self.importance_cap
        return truncated_importance_weight(*inputs)

    def _old_logp(self, scores: Scores, targets: Targets) -> jax.Array:
        assert targets.old_logp is not None
        return jnp.where(self.on_policy, jax.lax.stop_gradient(scores.logp), targets.old_logp)


class Preference(struct.PyTreeNode):
    """The mean loss of pairs. Each even row is chosen over the row after it."""

    rows_per_example: ClassVar[int] = 2
    trains_entropy: ClassVar[bool] = False
    sums_over_tokens: ClassVar[bool] = False

    pair_loss: Callable[..., tuple[jax.Array, dict[str, Any]]]  # as `PolicyGradient.token_loss`

    def loss(self, scores: Scores, targets: Targets) -> Ratio:
        real = targets.mask[::2].any(-1)
        return jnp.where(real, self._pair_loss(scores.logp, targets, 0)[0], 0).sum(), real.sum()

    def measure(self, scores: Scores, targets: Targets) -> Measurements:
        assert targets.ref_logp is not None
        # log σ(z) − log σ(−z) = z, so this is the margin whatever weights the loss gives to turns.
        loss, metrics = self._pair_loss(scores.logp, targets, 0)
        margin = self._pair_loss(scores.logp, targets, 1)[0] - loss
        values = {"preference/margin": margin, "preference/accuracy": margin > 0}
        values |= _spread("loss", metrics, loss)
        per_row = {
            "logratio": (scores.logp - targets.ref_logp).sum(-1, where=targets.mask),
            "tokens": targets.mask.sum(-1),
            "turns": targets.turn.max(-1) + 1,
        }
        for name, value in per_row.items():
            values[f"preference/chosen_{name}"] = value[::2]
            values[f"preference/rejected_{name}"] = value[1::2]
        return {name: (value, targets.mask[::2].any(-1)) for name, value in values.items()}

    def _pair_loss(self, logp: jax.Array, targets: Targets, winner: int) -> Any:
        assert targets.ref_logp is not None
        logratio = jnp.where(targets.mask, logp - targets.ref_logp, 0)
        chosen, rejected = slice(winner, None, 2), slice(1 - winner, None, 2)
        return self.pair_loss(
            chosen_logratio=logratio[chosen],
            rejected_logratio=logratio[rejected],
            chosen_turn=targets.turn[chosen],
            rejected_turn=targets.turn[rejected],
        )


def _spread(part: str, metrics: dict[str, Any], like: jax.Array) -> dict[str, jax.Array]:
    """A part's own metrics in the shape of its result. One may be a number, or one for each row."""
    arrays = {f"{part}/{name}": jnp.asarray(x, like.dtype) for name, x in metrics.items()}
    return {name: jnp.broadcast_to(x.T, like.T.shape).T for name, x in arrays.items()}
