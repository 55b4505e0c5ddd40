"""What the update needs of a packed batch, whichever way it was packed."""

from typing import Any, NamedTuple, Protocol

import jax

from turnax.algos.policy.inputs import Inputs


class MicroBatch(Protocol):
    """The tokens of one forward pass, and the targets that are scored after it."""

    @property
    def source(self) -> Any:
        """`[M]`: which of the pass's hidden states, counted over all blocks, predicts a target."""

    @property
    def target(self) -> Any:
        """`[M]`: the target tokens."""

    @property
    def num_targets(self) -> Any:
        """`[]`: how many of the targets are real. They come first."""

    @property
    def rows(self) -> Any:
        """Which rows of the batch are here, padded with an index past the last row."""

    def inputs(self) -> Inputs:
        """Returns what the model is run on."""

    def origins(self) -> tuple[jax.Array, jax.Array]:
        """Returns for each of those `[B, Q]` tokens a row of the batch, and its position there."""


class Packed(NamedTuple):
    micro_batches: MicroBatch  # a pytree, with a first axis of micro-batches
    count: Any  # [] how many of those are in use. The rest are blank
    target_index: Any  # [R, T] the place of each trained token among its micro-batch's targets

    def micro_batch(self, index: jax.Array | int) -> MicroBatch:
        chosen: MicroBatch = jax.tree.map(lambda x: x[index], self.micro_batches)
        return chosen
