"""Samples turns for hosted rollouts, completions and the server.

Requests join and leave the batch between steps. Whoever adds one chooses its row, and a row keeps
its context afterwards, so a later turn there prefills only what is new.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from turnax.algos.policy.details import ROUTES, Details
from turnax.algos.policy.generation import Sampling, Sequences, Until
from turnax.algos.policy.sampling import turn_noise
from turnax.algos.policy.transformer import Transformer, Variables
from turnax.experiments.core.devices import Devices
from turnax.experiments.inference.contexts import CacheManager
from turnax.experiments.inference.model_runner import ModelRunner
from turnax.experiments.inference.pool_manager import PoolManager
from turnax.experiments.inference.row_manager import RecurrentRowManager, RowManager
from turnax.experiments.inference.speculation import Drafter

_NO_LIMIT = 2**30


@dataclasses.dataclass(eq=False)
class GenerationRequest:
    """How to sample one turn. The engine fills in `tokens`, `logp` and `details`."""

    max_tokens: int
    temperature: float
    # Is shown the tokens so far, for each one in order, and may end the turn before a stop token.
    should_stop: Callable[[list[int]], bool] | None = None
    tokens: list[int] = dataclasses.field(default_factory=list)
    logp: list[float] = dataclasses.field(default_factory=list)
    top_tokens: int = 0  # how many of the likeliest to report with each token
    with_routes: bool = False  # whether to report the experts of its context and its tokens
    # Each array's last entry is about the turn's last token.
    details: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


class Engine:
    def __init__(
        self, model: Transformer, prefix: np.ndarray, rows: int, max_tokens: int, devices: Devices
    ) -> None:
        self.cache = _manager(model)(rows, max_tokens, len(devices))
        self.runner = ModelRunner(model, prefix, self.cache, devices)
        self.running: dict[int, GenerationRequest] = {}  # by row. Delete one to abort it
        self.sampled_tokens = self.passes = 0  # summed over rows
        self._prefix = prefix
        self._has_experts = model.arch.experts_per_token > 0
        self._unread: dict[int, Sequence[int]] = {}  # tokens that are not yet in the cache
        self._noise = np.zeros(self.cache.tokens.shape, np.float32)
        self._drafter = self._new_drafter()

    def open(self, variables: Variables) -> None:
        """Takes the weights. Nothing computed with earlier ones is kept."""
        self.running.clear()
        self.cache.clear(range(len(self.cache.length)))
        self._drafter = self._new_drafter()
        self.runner.open(variables)

    def close(self) -> None:
        self.runner.close()

    def memory(self, variables: Variables) -> dict[str, int]:
        return self.runner.memory(variables, *self._inputs((), 0, 1))

    def lowered(self, variables: Variables) -> dict[str, Any]:
        return self.runner.lowered(variables, *self._inputs((), 0, 1))

    def add(
        self, row: int, request: GenerationRequest, context: Sequence[int], noise: np.ndarray
    ) -> None:
        """`context` follows the prefix, and starts with what the row holds.

        `noise` has a uniform number for each token of the turn.
        """
        self.running[row], self._unread[row] = request, context[self.cache.length[row] :]
        noise = noise[len(request.tokens) : request.max_tokens]
        self._noise[row, len(context) : len(context) + len(noise)] = noise
        if self._drafter:
            self._drafter.read(self._unread[row])

    def step(
        self, stop_ids: Collection[int], stragglers: int = 0, max_passes: int = _NO_LIMIT
    ) -> dict[int, GenerationRequest]:
        """Decodes towards having only `stragglers` requests left, and gives those that finished.

        It takes one transfer from the devices, and stops early if its pass's shape stops suiting.
        A turn's last token stays out of the cache until the next turn's prefill.
        """
        cache, rows = self.cache, list(self.running)
        self.runner.prefill({row: self._unread[row][:-1] for row in rows})
        cache.tokens[rows, cache.length[rows]] = [self._unread[row][-1] for row in rows]
        acceptance = self._drafter.acceptance if self._drafter else 0.0
        longest = int(cache.length[rows].max())
        shape, *contexts = self.runner.shapes.for_decoding(self._contexts(), longest, acceptance)
        top = max(request.top_tokens for request in self.running.values())
        x: Any = self.runner.generate(
            shape._replace(top=top), *self._inputs(stop_ids, stragglers, max_passes, *contexts)
        )
        cache.tokens[rows] = x.tokens[rows]
        cache.slots[rows] = x.slots[rows]
        cache.computed_tokens += int(x.used.sum())
        self.passes += int(x.passes.sum())

        finished = {}
        counts = []
        starts = (cache.length + 1).tolist()
        ends = (x.cached + 1).tolist()
        for row in rows:
            request = self.running[row]
            new = row, slice(starts[row], ends[row])
            count, stopped = _extend(request, x.tokens[new].tolist(), x.logp[new].tolist())
            if request.top_tokens:
                _add_top_tokens(request, {name: y[new][:count] for name, y in x.details.items()})
            counts.append(count)
            self._unread[row] = request.tokens[-1:] if count else self._unread[row][-1:]
            if stopped or not x.running[row]:
                finished[row] = self.running.pop(row)
                if request.with_routes and self._has_experts:
                    request.details[ROUTES] = self.runner.routes(row)[: cache.length[row] + count]

        # A request that has stopped itself may leave some of the tokens that were drawn.
        taken = cache.length[rows] + counts
        cache.set_lengths(rows, x.cached[rows])
        cache.set_lengths(rows, cache.reusable(rows, taken))
        self.sampled_tokens += sum(counts)
        if self._drafter:
            so_far = (cache.tokens[row, : cache.length[row] + 1] for row in rows)
            self._drafter.learn(zip(so_far, counts, strict=True))
        return finished

    def _new_drafter(self) -> Drafter | None:
        return Drafter(self._prefix.tolist()) if self.runner.may_draft else None

    def _contexts(self) -> int:
        """Counts the distinct contexts of the busiest device."""
        cache, rows = self.cache, np.array(list(self.running))
        previous = np.where(cache.length[rows], cache.slots[rows, cache.length[rows] - 1], -1)
        newest = cache.tokens[rows, cache.length[rows]]
        ends = set(
            zip(cache.device[rows].tolist(), previous.tolist(), newest.tolist(), strict=True)
        )
        return max(collections.Counter(device for device, _, _ in ends).values())

    def _inputs(
        self,
        stop_ids: Collection[int],
        stragglers: int,
        max_passes: int,
        fewest: int = 0,
        most: int = _NO_LIMIT,
    ) -> tuple[Any, ...]:
        """Those of `generation.generate`, after the weights and the cache."""
        cache, rows, requests = self.cache, list(self.running), self.running.values()
        last = np.zeros_like(cache.length)
        last[rows] = cache.length[rows] + [x.max_tokens - len(x.tokens) for x in requests]
        temperature = np.zeros(len(last), np.float32)
        temperature[rows] = [x.temperature for x in requests]
        sampling = Sampling(self._noise, last, temperature)  # type: ignore[arg-type]
        arrays: dict[str, Any] = {
            "tokens": cache.tokens,
            "logp": np.zeros_like(self._noise),
            "slots": cache.slots,
            "cached": cache.length,
            "running": last > 0,
            "free": cache.free_slots(),
            "used": np.zeros(cache.devices, np.int32),
            "passes": np.zeros_like(last),
        }
        running = (last > 0).reshape(cache.devices, -1).sum(-1)
        left = running * stragglers // max(len(self.running), 1)
        # A device that has fewer contexts than the busiest must not stop for that.
        limits: Any = left, max_passes, fewest * (running == running.max()), most
        until = Until._make(np.full(cache.devices, x, np.int32) for x in limits)
        stops = np.array(sorted(stop_ids), np.int32)
        drafts = self._drafter.table if self._drafter else None
        return Sequences(**arrays), sampling, until, stops, drafts


def _manager(model: Transformer) -> Callable[[int, int, int], CacheManager]:
    if model.arch.is_recurrent:
        return RecurrentRowManager
    return RowManager if model.caches_rows else PoolManager


def _extend(request: GenerationRequest, tokens: list[int], logp: list[float]) -> tuple[int, bool]:
    """Returns how many of the tokens the request took, and whether it asked to stop."""
    for i, token in enumerate(tokens):
        request.tokens.append(token)
        request.logp.append(logp[i])
        if request.should_stop and request.should_stop(request.tokens):
            return i + 1, True
    return len(tokens), False


def _add_top_tokens(request: GenerationRequest, details: Details) -> None:
    for name, new in details.items():
        own = new[:, : request.top_tokens]
        request.details[name] = np.concatenate([request.details.get(name, own[:0]), own])


def draw_noise(keys: np.ndarray, turns: np.ndarray, tokens: int) -> np.ndarray:
    """`turn_noise`, from the data of keys."""
    return np.asarray(_noise(keys, turns, tokens))


@jax.jit(static_argnums=2)
def _noise(keys: jax.Array, turns: jax.Array, tokens: int) -> jax.Array:
    return turn_noise(jax.random.wrap_key_data(keys), turns, tokens)
