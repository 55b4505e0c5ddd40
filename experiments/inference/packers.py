"""Chooses between the two packings, and the size of their micro-batches."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from turnax.algos.packing.flat import FlatPacking, pack_flat
from turnax.algos.packing.packed import Packed
from turnax.algos.packing.tree import TreePacking, count_nodes, pack_tree
from turnax.algos.policy.architecture import Architecture
from turnax.algos.sizes import next_multiple, power_of_two

Packing = Literal["tree", "flat"]
Packer = Callable[[Any, Any], Packed]  # of one device's `[R, T]` tokens, and which are trained

_LONGEST_FLAT_ROW = 512  # tokens
_LEAST_FILL = 0.75  # the share of a flat batch's tokens that a tree would have to compute too


class Layout(NamedTuple):
    """A batch as the packers see it."""

    tokens: np.ndarray  # [devices, R, T]
    trained: np.ndarray  # [devices, R, T]
    rows_per_example: int  # which must stay in one micro-batch
    rows_per_episode: int
    most_trained: int | None  # tokens of a row, if a limit on sampling says so


def choose_packing(arch: Architecture, layout: Layout) -> Packing:
    """Chooses flat for a small model's short rows, if they are nearly full and share little.

    A token costs some 40% less there than in a tree, whose gathers outweigh small matmuls.
    """
    width = layout.tokens.shape[-1]
    if not arch.is_small or width > _LONGEST_FLAT_ROW:
        return "tree"
    flat_tokens = layout.trained.any(-1).sum() * width
    nodes = sum(map(count_nodes, layout.tokens, layout.trained))
    return "flat" if nodes > _LEAST_FILL * flat_tokens else "tree"


def flat_packer(layout: Layout, micro_batch_tokens: int) -> Packer:
    _, rows, width = layout.tokens.shape
    examples = max(micro_batch_tokens // (layout.rows_per_example * width), 1)
    most_trained = layout.most_trained or width
    if layout.trained.sum(-1).max() > most_trained:  # as in episodes that a user has made
        most_trained = width
    packing = FlatPacking(
        rows=min(examples * layout.rows_per_example, rows),
        targets_per_row=min(most_trained, width - 1),
        rows_per_example=layout.rows_per_example,
    )
    return functools.partial(pack_flat, packing=packing)


def tree_packer(arch: Architecture, layout: Layout, micro_batch_tokens: int) -> Packer:
    _, rows, width = layout.tokens.shape
    most_rows = None
    if layout.rows_per_episode > 1:  # most rows are then empty
        filled = int(layout.trained.any(-1).sum(-1).max())
        most_rows = power_of_two(max(filled, rows // layout.rows_per_episode))
    block = 32 if arch.is_small else 64
    longest = next_multiple(width, block) if arch.is_recurrent else width
    nodes = next_multiple(max(micro_batch_tokens, layout.rows_per_example * longest), block)
    packing = TreePacking(nodes, block, layout.rows_per_example, most_rows, arch.is_recurrent)
    return functools.partial(pack_tree, packing=packing)
