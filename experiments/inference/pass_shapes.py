"""The few fixed shapes of the sampler's passes, and which of them suits the work at hand."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from turnax.algos.policy.generation import PassShape
from turnax.algos.policy.transformer import Transformer
from turnax.algos.sizes import next_multiple, power_of_two
from turnax.experiments.inference.pool_manager import SPARE_SLOTS

_DRAFTED_BLOCK = 4  # tokens
_MARGIN = 1.15  # by which drafts must promise to be faster. Twice that changes the shape mid-turn
_POOL_BLOCK = 8  # tokens of prefill. Narrow blocks waste little, and can be shared
_NARROWEST_BLOCK = 64  # tokens of prefill, in a cache of rows
_ROWS_PASS, _CPU_ROWS_PASS = 1024, 256  # and those of a whole pass
_FEWEST_KEYS = 512


class PrefillShape(NamedTuple):
    blocks: int
    width: int


class PassShapes:
    """Each shape is a program to compile, so there are few."""

    def __init__(self, model: Transformer, rows: int, max_tokens: int) -> None:
        """`rows` are those of one device."""
        self._rows = rows
        self._max_tokens = max_tokens
        self._caches_rows = model.caches_rows
        self._is_small = model.arch.is_small
        # Loading the weights once costs about as much as computing this many tokens.
        self._pass_cost = 256 if self._caches_rows else 32
        # A row with several blocks gets a pass for each, as a recurrent state needs.
        self._rows_pass = _ROWS_PASS if model.compute.caches_rows else _CPU_ROWS_PASS
        # A recurrent state could not take back a draft that is rejected.
        widths = [1] if self._is_small or model.arch.is_recurrent else [1, _DRAFTED_BLOCK]
        if self._caches_rows:
            self.decoding = [PassShape(rows, width) for width in widths]
        elif self._is_small:  # its passes cost little more than their tokens, so they are small
            self.decoding = [PassShape(min(max(32, rows // 4), rows, SPARE_SLOTS), 1)]
        else:
            kinds = itertools.product(widths, [16, 64])
            self.decoding = list(dict.fromkeys(PassShape(min(n // w, rows), w) for w, n in kinds))

    def for_decoding(
        self, contexts: int, longest: int, acceptance: float
    ) -> tuple[PassShape, int, int]:
        """Chooses the one that gives most tokens for its cost, if drafts are right that often.

        Also returns the fewest and the most distinct contexts for which it is nearly the best.
        `longest` is the most tokens that a running row has in the cache.
        """
        blocks, width = np.array([(x.blocks, x.width) for x in self.decoding]).T[..., None]
        busy = np.minimum(blocks, np.arange(1, self._rows + 1))
        tokens = busy * (1 - acceptance**width) / (1 - acceptance)
        # A block reads its context's keys at about the cost of one more token.
        rates = tokens / (self._pass_cost + blocks * width + busy) / np.where(width > 1, _MARGIN, 1)
        best = rates[:, contexts - 1].argmax()
        suits = np.flatnonzero(rates[best] * _MARGIN**2 >= rates.max(0)) + 1
        return self.reaching(self.decoding[best], longest), int(suits.min()), int(suits.max())

    def reaching(self, shape: PassShape, longest: int) -> PassShape:
        """In a cache of rows, a pass reads 512, 1,024, 1,536, 2,048, 3,072 … positions."""
        if not self._caches_rows:
            return shape
        needed = longest + shape.width
        keys = next_multiple(needed, max(power_of_two(needed) // 4, _FEWEST_KEYS))
        return shape._replace(keys=min(keys, self._max_tokens))

    def block_width(self, tokens: int) -> int:
        """Chooses the width of the blocks in which this many new tokens of a row are prefilled."""
        if not self._caches_rows:
            return _POOL_BLOCK
        return min(max(power_of_two(tokens), _NARROWEST_BLOCK), self._rows_pass)

    def prefill_keys(self, longest: int) -> int:
        """In a cache of rows, prefill reads 1,024, 4,096, 16,384 … positions."""
        keys = 2 * _FEWEST_KEYS if self._caches_rows else self._max_tokens
        while keys < longest:
            keys *= 4
        return min(keys, self._max_tokens)

    def for_prefill(self, count: int, width: int) -> Iterator[tuple[range, PrefillShape]]:
        """Divides `count` blocks among shapes.

        What does not fill a large pass is padded to one, or takes small passes if that is cheaper.
        """
        if self._caches_rows:
            small = large = self._rows_pass // width
        else:
            small, large = (16, 16) if self._is_small else (8, 64)

        def cost(blocks: int, size: int) -> int:
            return -(-blocks // size) * (self._pass_cost + size * width)

        rest = count % large
        in_large = count - rest if cost(rest, small) < cost(rest, large) else count
        yield range(in_large), PrefillShape(large, width)
        yield range(in_large, count), PrefillShape(small, width)
