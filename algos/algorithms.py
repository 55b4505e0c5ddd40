"""Algorithms by name. An online one is an advantage, a per-token loss and a reduction.

Those three are its parts. Each is a function, whose keywords are keys of a config's `algo` section.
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
    "grpo_passk": _GRPO | {"advantage": "passk"},
    "analytic_passk": _GRPO | {"advantage": "analytic_passk", "signal": "success"},
    "turn_grpo": _GRPO | {"advantage": "turn"},
    "cispo": _GRPO | {"loss": "cispo"},
    "gspo": _GRPO | {"loss": "gspo", "reduction": "seq-mean-token-mean"},
    "dr_grpo": _GRPO | {"normalize_std": False, "reduction": "seq-mean-token-sum-norm"},
    "dapo": _GRPO | {"eps_high": 0.28, "resample": 3},
    "dpo": {"loss": "dpo"},
    "dmpo": {"loss": "dmpo"},
    "sft": {},
    "judge": {},
}

# By stage, and then by the key that names the part.
PARTS: dict[str, dict[str, dict[str, Any]]] = {
    "rl": {"advantage": ADVANTAGES, "loss": LOSSES, "reduction": REDUCTIONS},
    "preference": {"loss": PAIR_LOSSES},
    "sft": {},
    "judge": {},
}
