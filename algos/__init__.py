"""The maths, in pure JAX: arrays in, arrays out. What is exported here is public."""

from turnax.algos.advantages import (
    analytic_passk_advantages,
    gdpo_advantages,
    gigpo_advantages,
    grpo_advantages,
    maxrl_advantages,
    passk_advantages,
    reinforce_pp_advantages,
    rloo_advantages,
    turn_advantages,
)
from turnax.algos.curriculum import CurriculumState, init_curriculum, record_outcomes, select_tasks
from turnax.algos.losses import (
    centered_loss,
    cispo_loss,
    clipped_loss,
    dppo_loss,
    gspo_loss,
    kl_penalty,
    sapo_loss,
    value_loss,
)
from turnax.algos.preferences import dmpo_loss, dpo_loss
from turnax.algos.reductions import aggregate
from turnax.algos.returns import gae_advantages, whiten

__all__ = [
    "CurriculumState",
    "aggregate",
    "analytic_passk_advantages",
    "centered_loss",
    "cispo_loss",
    "clipped_loss",
    "dmpo_loss",
    "dpo_loss",
    "dppo_loss",
    "gae_advantages",
    "gdpo_advantages",
    "gigpo_advantages",
    "grpo_advantages",
    "gspo_loss",
    "init_curriculum",
    "kl_penalty",
    "maxrl_advantages",
    "passk_advantages",
    "record_outcomes",
    "reinforce_pp_advantages",
    "rloo_advantages",
    "sapo_loss",
    "select_tasks",
    "turn_advantages",
    "value_loss",
    "whiten",
]
