"""The built-in environments, as some reproductions need them. Their rules are never changed.

A sweep runs an `env` file afresh for each point. The factories are in modules that it only
imports, so each declaration is made, and compiled, once.
"""

from typing import Any

from turnax.scripts.reproductions.variants.game import routes
from turnax.scripts.reproductions.variants.ops import any_horizon, half_known, more_alike
from turnax.scripts.reproductions.variants.sop import Chatty

__all__ = [
    "Chatty",
    "any_horizon",
    "half_known",
    "more_alike",
    "routes",
]


def named(factory: str, **options: Any) -> dict[str, Any]:
    """The value of `env` for one of these factories."""
    return {"name": f"{__file__}:{factory}", **options}
