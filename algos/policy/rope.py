"""Rotary position embeddings (arXiv 2104.09864), and their scalings for long contexts."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Long-context RoPE divides frequencies by `factor`. Llama 3's leaves the fast ones alone."""

    factor: float
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_max_position_embeddings: int | None = None

    def multipliers(self, frequencies: np.ndarray, theta: float) -> np.ndarray | float:
        if not self.original_max_position_embeddings:
            return 1 / self.factor
        turns = self.original_max_position_embeddings * frequencies / (2 * np.pi)
        band = np.array([self.low_freq_factor, self.high_freq_factor], float)
        return np.asarray(np.interp(turns, band, [1 / self.factor, 1]))


@dataclasses.dataclass(frozen=True)
class Yarn:
    """YaRN (arXiv 2309.00071) divides only the frequencies that made few turns in training."""

    factor: float
    original_max_position_embeddings: int
    attention_factor: float  # by which what is turned is also lengthened
    beta_fast: float = 32.0  # turns, above which a frequency is left alone
    beta_slow: float = 1.0
    truncate: bool = True

    def multipliers(self, frequencies: np.ndarray, theta: float) -> np.ndarray | float:
        def place_of(turns: float) -> float:
            ratio = self.original_max_position_embeddings / (2 * math.pi * turns)
            return len(frequencies) * math.log(ratio, theta)

        low, high = place_of(self.beta_fast), place_of(self.beta_slow)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * len(frequencies) - 1)
        share = np.clip((np.arange(len(frequencies)) - low) / (high - low or 1e-3), 0, 1)
        return np.asarray(1 - share + share / self.factor)


def rope_frequencies(
    width: int, theta: float | None, scaling: RopeScaling | Yarn | None
) -> NDArray[np.float32]:
    """Returns the `[width / 2]` angles by which a position turns a head. Without `theta`, zeros."""
    if theta is None:
        return np.zeros(width // 2, np.float32)
    frequencies = theta ** -(np.arange(0, width, 2) / width)
    if scaling:
        frequencies *= scaling.multipliers(frequencies, theta)
    return np.asarray(frequencies, np.float32)


def rotate(
    x: jax.Array, positions: jax.Array, frequencies: jax.Array, length: jax.Array
) -> jax.Array:
    """Turns `[B, Q, heads, E]` queries or keys by their `[B, Q]` positions.

    Only as much of each head turns as there are frequencies for, and that is scaled by `length`.
    """
    angles = positions[..., None, None].astype(jnp.float32) * frequencies
    table = length * jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
    # XLA takes sines to be cheap, and would compute them again for each head and each use. It
    # cannot fuse through a product, which makes the tiny policy's rollouts a fifth faster.
    table = jnp.matmul(table, jnp.eye(table.shape[-1]), precision="highest")
    cos, sin = jnp.split(table, 2, axis=-1)
    a, b, rest = jnp.split(x, [len(frequencies), 2 * len(frequencies)], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)
