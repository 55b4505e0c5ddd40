"""Algorithms by name. An online one is an advantage, a per-token loss and a reduction.

Those are its parts, and it may add a task selector. Each is a function, whose
parameters name the inputs that it needs, and whose other keywords are keys of a config's `algo`.
"""

from collections.abc import Callable
from typing import Any

from turnax.algos.advantages import ADVANTAGES
from turnax.algos.losses import LOSSES
from turnax.algos.preferences import PAIR_LOSSES
from turnax.algos.reductions import REDUCTIONS

Part = Callable[..., Any]
_GRPO = {"advantage": "grpo", "loss": "clipped", "reduction": "token-mean"}
ALGORITHMS: dict[str, dict[str, Any]] = {
    "grpo": _GRPO,
    "rloo": _GRPO | {"advantage": "rloo"},
    "reinforce_pp": _GRPO | {"advantage": "reinforce_pp"},
    "maxrl": _GRPO | {"advantage": "maxrl", "signal": "success"},
    "gdpo": _GRPO | {"advantage": "gdpo"},
    "grpo_passk": _GRPO | {"advantage": "passk"},
    "analytic_passk": _GRPO | {"advantage": "analytic_passk", "signal": "success"},
    "turn_grpo": _GRPO | {"advantage": "turn"},
    "cispo": _GRPO | {"loss": "cispo"},
    "gspo": _GRPO | {"loss": "gspo", "reduction": "seq-mean-token-mean"},
    "dr_grpo": _GRPO | {"normalize_std": False, "reduction": "seq-mean-token-sum-norm"},
    "dapo": _GRPO | {"eps_high": 0.28, "resample": 3},
    "gigpo": _GRPO | {"advantage": "gigpo"},
    "ppo": _GRPO | {"advantage": "gae"},
    "sapo": _GRPO | {"loss": "sapo", "reduction": "seq-mean-token-mean"},
    "dppo": _GRPO | {"loss": "dppo"},
    "score_centering": _GRPO | {"loss": "centered"},
    "distill": _GRPO | {"advantage": "distill"},
    "dpo": {"loss": "dpo"},
    "dmpo": {"loss": "dmpo"},
    "sft": {},
    "judge": {},
}

# By stage, and then by the key that names the part.
PARTS: dict[str, dict[str, dict[str, Any]]] = {
    "rl": {"advantage": ADVANTAGES, "loss": LOSSES, "reduction": REDUCTIONS, "selector": {}},
    "preference": {"loss": PAIR_LOSSES},
    "sft": {},
    "judge": {},
}

# With one of each, a token's term in the loss does not depend on the rest of its episode.
TOKENWISE_LOSSES = "clipped", "cispo", "sapo", "dppo", "centered"
TOKENWISE_REDUCTIONS = "token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"

# What a part may ask for, by naming a parameter. docs/plugins.md describes them.
EPISODE_INPUTS = "rewards", "success", "valid", "metrics"
TURN_INPUTS = "turn_rewards", "turn_lengths", "states"
TOKEN_INPUTS = "token_rewards", "mask", "values", "sampler_logp", "ref_logp", "teacher_logp"
TOP_INPUTS = "top_logp", "sampler_top_logp"
INPUTS: dict[str, dict[str, tuple[str, ...]]] = {
    "rl": {
        "advantage": (*EPISODE_INPUTS, *TURN_INPUTS, *TOKEN_INPUTS),
        "loss": (
            "logp",
            "old_logp",
            "advantages",
            "mask",
            "entropy",
            "ref_logp",
            "sampler_logp",
            "turn",
            *TOP_INPUTS,
        ),
        "reduction": ("per_token", "mask"),
        "selector": ("pass_rates", "trials", "key", "state", "size", "step"),
    },
    "preference": {
        "loss": ("chosen_logratio", "rejected_logratio", "chosen_turn", "rejected_turn")
    },
}
