"""What the sampler can report of each draw, besides the token and its log-prob.

Each array has an entry for each token, which describes the pass that predicted that token.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from turnax.algos.policy.compute import MASK_VALUE

TOP_IDS = "top_ids"  # [..., k] the likeliest tokens
TOP_LOGP = "top_logp"  # [..., k] their log-probs, at the sampling temperature
ROUTES = "routes"  # [..., layers, k] the experts that each layer chose

# What stands where nothing was reported.
BLANK: dict[str, Any] = {
    TOP_IDS: np.int32(-1),
    TOP_LOGP: np.float32(MASK_VALUE),
    ROUTES: np.int16(-1),
}

Details = Mapping[str, Any]


def last_entries(details: Details, count: int) -> Details:
    """Keeps what describes the last `count` tokens, and lets the rest be freed."""
    return {name: x[max(len(x) - count, 0) :].copy() for name, x in details.items()}
