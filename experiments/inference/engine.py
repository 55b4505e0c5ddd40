"""The one decoding loop outside compiled rollouts, for hosted rollouts, completions and the server.

Requests join and leave the batch at any token. Whoever adds one chooses its row, and a row keeps
its context afterwards, so a later turn there prefills only what is new.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.sampling import turn_noise
from turnax.algos.policy.transformer import Variables
from turnax.experiments.core.devices import Devices
from turnax.experiments.inference.kv_cache import KVCacheManager
from turnax.experiments.inference.model_runner import ModelRunner


@dataclasses.dataclass(eq=False)
class GenerationRequest:
    """How to sample one turn. The engine fills in `tokens` and `logp`."""

    max_tokens: int
    temperature: float
    should_stop: Callable[[list[int]], bool]  # called with the tokens so far, as each is drawn
    tokens: list[int] = dataclasses.field(default_factory=list)
    logp: list[float] = dataclasses.field(default_factory=list)


class Engine:
    def __init__(
        self, arch: Architecture, prefix: np.ndarray, rows: int, max_tokens: int, devices: Devices
    ) -> None:
        self.cache = KVCacheManager(rows, max_tokens, len(devices))
        self.runner = ModelRunner(arch, prefix, self.cache, devices)
        self.running: dict[int, GenerationRequest] = {}  # by row. Delete one to abort it
        self._pending: dict[int, Sequence[int]] = {}  # tokens that are not yet in the cache
        self._noise: dict[int, np.ndarray] = {}

    def open(self, variables: Variables) -> None:
        """Takes the weights. Nothing computed with earlier ones is kept."""
        self.running.clear()
        self.cache.clear(range(len(self.cache.length)))
        self.runner.open(variables)

    def close(self) -> None:
        self.runner.close()

    def add(
        self, row: int, request: GenerationRequest, context: Sequence[int], noise: np.ndarray
    ) -> None:
        """`context` follows the prefix, and starts with what the row holds.

        `noise` has a uniform number for each token to draw.
        """
        self.running[row], self._noise[row] = request, noise
        self._pending[row] = context[self.cache.length[row] :]

    def step(self) -> dict[int, GenerationRequest]:
        """Draws one token for each running request, and gives those that have finished.

        A turn's last token stays out of the cache until the next turn's prefill.
        """
        self.runner.forward({row: self._pending[row] for row in self.running})
        finished = {}
        for temperature in {request.temperature for request in self.running.values()}:
            rows = [row for row, x in self.running.items() if x.temperature == temperature]
            noise = [self._noise[row][len(self.running[row].tokens)] for row in rows]
            drawn = self.runner.sample(np.array(rows), np.array(noise), temperature)
            for row, token, logp in zip(rows, *(x.tolist() for x in drawn), strict=True):
                request, self._pending[row] = self.running[row], [token]
                request.tokens.append(token)
                request.logp.append(logp)
                if request.should_stop(request.tokens) or len(request.tokens) >= request.max_tokens:
                    finished[row] = self.running.pop(row)
        return finished


def draw_noise(keys: np.ndarray, turns: np.ndarray, tokens: int) -> np.ndarray:
    """`turn_noise`, from the data of keys."""
    return np.asarray(_noise(keys, turns, tokens))


@jax.jit(static_argnums=2)
def _noise(keys: jax.Array, turns: jax.Array, tokens: int) -> jax.Array:
    return turn_noise(jax.random.wrap_key_data(keys), turns, tokens)
