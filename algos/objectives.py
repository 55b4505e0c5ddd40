"""Objectives: what an update minimises, as a function of the log-probs of the trained tokens.

An objective is a pytree. Its numbers are leaves, so changing one does not compile again.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import struct

from turnax.algos.losses import KLEstimator, importance_ratio, kl_penalty
from turnax.algos.reductions import Ratio, token_mean

# Values and the mask of those that count. A name that ends in `_max` or `_min` is reduced that way
# over the whole batch, and any other by its mean.
Measurements = dict[str, tuple[jax.Array, jax.Array]]


class Targets(NamedTuple):
    """What an objective knows about each token. An episode is one row here, even if split."""

    turn: jax.Array  # −1 where the token is not trained
    old_logp: jax.Array | None = None  # the trainer's, under the weights that sampled
    sampler_logp: jax.Array | None = None  # what the sampler reported; only measured against
    advantages: jax.Array | None = None
    ref_logp: jax.Array | None = None
    followed: jax.Array | None = None  # tokens whose clipping is measured apart

    @property
    def mask(self) -> jax.Array:
        return self.turn >= 0


class Objective(Protocol):
    rows_together: ClassVar[int]  # how many neighbouring rows one term of the loss reads

    def loss(self, logp: jax.Array, targets: Targets) -> Ratio:
        """These rows' part of the loss's total and of its count. The count ignores `logp`."""

    def measure(self, logp: jax.Array, targets: Targets) -> Measurements:
        """What to log."""


@struct.dataclass
class Likelihood:
    """Supervised fine-tuning: the mean of −x over the agent's tokens."""

    rows_together: ClassVar[int] = 1

    def loss(self, logp: jax.Array, targets: Targets) -> Ratio:
        return token_mean(-logp, targets.mask)

    def measure(self, logp: jax.Array, targets: Targets) -> Measurements:
        return {}


class PolicyGradient(struct.PyTreeNode):
    """A per-token loss, an optional KL term, and a reduction."""

    rows_together: ClassVar[int] = 1

    # Both are `jax.tree_util.Partial`s that hold their settings.
    token_loss: Callable[..., jax.Array]  # (logp, old_logp, advantages, mask=) -> per token
    reduction: Callable[..., Ratio]  # (per_token, mask) -> (total, count)
    kl_coef: float = 0.0
    kl_estimator: KLEstimator = struct.field(pytree_node=False, default="k2")
    # The weights are still those that sampled, so `logp` itself is the old log-prob.
    on_policy: bool = False
    # Whether a token without a gradient is a clipped one. A loss with other terms breaks that.
    measures_clipping: bool = struct.field(pytree_node=False, default=True)

    def loss(self, logp: jax.Array, targets: Targets) -> Ratio:
        per_token = self._token_loss(logp, targets)
        if targets.ref_logp is not None:
            kl = kl_penalty(logp, targets.ref_logp, estimator=self.kl_estimator)
            per_token += self.kl_coef * kl
        return self.reduction(per_token, targets.mask)

    def measure(self, logp: jax.Array, targets: Targets) -> Measurements:
        ratio = importance_ratio(logp, self._old_logp(logp, targets))
        values = {"ratio_min": ratio, "ratio_max": ratio}
        if targets.sampler_logp is not None:
            values["sampler_kl"] = kl_penalty(targets.sampler_logp, logp, estimator="k3")
            values["logp_gap"] = values["logp_gap_max"] = jnp.abs(logp - targets.sampler_logp)
        if targets.ref_logp is not None:
            values["kl"] = kl_penalty(logp, targets.ref_logp, estimator="k3")
        measured = {name: (value, targets.mask) for name, value in values.items()}

        gradient = jax.grad(lambda x: self._token_loss(x, targets).sum(where=targets.mask))(logp)
        clipped = (gradient == 0) & (targets.advantages != 0)
        counted = targets.mask & self.measures_clipping  # a mean over no tokens is logged as null
        measured["clip_frac"] = clipped, counted
        if targets.followed is not None:
            rewarded = counted & targets.followed & (jnp.asarray(targets.advantages) > 0)
            measured["train/token/clip_frac"] = clipped, rewarded
        return measured

    def _token_loss(self, logp: jax.Array, targets: Targets) -> jax.Array:
        old_logp = self._old_logp(logp, targets)
        return self.token_loss(logp, old_logp, targets.advantages, mask=targets.mask)

    def _old_logp(self, logp: jax.Array, targets: Targets) -> jax.Array:
        assert targets.old_logp is not None
        return jnp.where(self.on_policy, jax.lax.stop_gradient(logp), targets.old_logp)


class Preference(struct.PyTreeNode):
    """The mean loss of pairs. Each even row is chosen over the row after it."""

    rows_together: ClassVar[int] = 2

    # (chosen_logratio, rejected_logratio, chosen_turn, rejected_turn) -> per pair; a `Partial`
    pair_loss: Callable[..., jax.Array]

    def loss(self, logp: jax.Array, targets: Targets) -> Ratio:
        real = targets.mask[::2].any(-1)
        return jnp.where(real, self._pair_loss(logp, targets, 0), 0).sum(), real.sum()

    def measure(self, logp: jax.Array, targets: Targets) -> Measurements:
        assert targets.ref_logp is not None
        # log σ(z) − log σ(−z) = z, so this is the margin whatever weights the loss gives to turns.
        margin = self._pair_loss(logp, targets, 1) - self._pair_loss(logp, targets, 0)
        values = {"preference/margin": margin, "preference/accuracy": margin > 0}
        per_row = {
            "logratio": (logp - targets.ref_logp).sum(-1, where=targets.mask),
            "tokens": targets.mask.sum(-1),
            "turns": targets.turn.max(-1) + 1,
        }
        for name, value in per_row.items():
            values[f"preference/chosen_{name}"] = value[::2]
            values[f"preference/rejected_{name}"] = value[1::2]
        return {name: (value, targets.mask[::2].any(-1)) for name, value in values.items()}

    def _pair_loss(self, logp: jax.Array, targets: Targets, winner: int) -> jax.Array:
        assert targets.ref_logp is not None
        logratio = jnp.where(targets.mask, logp - targets.ref_logp, 0)
        sides = slice(winner, None, 2), slice(1 - winner, None, 2)
        return self.pair_loss(*(x[side] for x in (logratio, targets.turn) for side in sides))
