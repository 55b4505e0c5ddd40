"""Packs rows into fixed-size micro-batches in which a common start is stored once.

Sorted rows form a tree of tokens: a row shares its start with the row before it, and adds nodes
for the rest. That covers a group's prompt, and any turns in which its members agreed. A token
attends to its ancestors. In the order in which nodes are added, every ancestor of a block of nodes
is in the block or on the path to its first node, so a block reads at most one row's length of keys.

This is index arithmetic on the host. Shapes depend on `Packing` and the input's shape alone.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


@dataclasses.dataclass(frozen=True)
class Packing:
    nodes: int  # tokens in a micro-batch: whole blocks, and enough for `rows_per_example` full rows
    block: int  # tokens that attend as one block
    rows_per_example: int = 1  # this many neighbouring rows stay in one micro-batch, as a pair must
    most_rows: int | None = None  # that have a trained token; by default all may

    def __post_init__(self) -> None:
        if self.nodes % self.block:
            raise ValueError(f"{self.nodes} nodes are not whole blocks of {self.block}")


class Tree(NamedTuple):
    """One micro-batch. Node j is an ancestor of node i ≥ j if `first[i] <= last[j]`."""

    tokens: np.ndarray  # [nodes]
    depth: np.ndarray  # [nodes]
    first: np.ndarray  # [nodes] the first and ...
    last: np.ndarray  # [nodes] ... the last of the micro-batch's rows that pass through the node
    path: np.ndarray  # [blocks, T] the ancestors of each block's first node, by depth
    source: np.ndarray  # [nodes] for each trained node, its parent ...
    target: np.ndarray  # [nodes] ... and its token
    num_targets: np.ndarray  # []
    rows: np.ndarray  # [R] the batch's rows that are here, then an index past the last row


class Packed(NamedTuple):
    trees: Tree  # with a first axis of micro-batches
    num_trees: np.ndarray  # [] how many of those are in use
    target_index: np.ndarray  # [rows, T] the place of each trained token among its tree's targets


def pack(tokens: np.ndarray, trained: np.ndarray, packing: Packing) -> Packed:
    """Packs `[rows, T]` tokens, each row as far as its last `trained` token."""
    rows, width = tokens.shape
    rows_per_example = packing.rows_per_example
    if trained[:, 0].any():
        raise ValueError("a row's first token has no context here and cannot be trained")
    if packing.nodes < rows_per_example * width:
        raise ValueError(
            f"{packing.nodes} nodes cannot hold {rows_per_example} rows of {width} tokens"
        )
    length = np.max(trained * np.arange(1, width + 1, dtype=np.int32), axis=1)
    tokens = np.where(np.arange(width) < length[:, None], tokens, -1).astype(np.int32)

    units = np.arange(rows).reshape(-1, rows_per_example)
    units = units[length[units].any(1)]
    as_bytes = tokens[units[:, 0]].view(f"V{4 * width}").ravel()
    order = units[np.argsort(as_bytes, kind="stable")].ravel()
    same = (tokens[order] == np.roll(tokens[order], 1, axis=0)) & (tokens[order] >= 0)
    shared = np.logical_and.accumulate(same, axis=1).sum(1)

    max_rows = min(rows, max(packing.nodes // 8 // rows_per_example, 1) * rows_per_example)
    sure_to_fit = min(max_rows, packing.nodes // (rows_per_example * width) * rows_per_example)
    blank = _blank_tree(packing, width, max_rows, rows)
    most_trees = -(-(packing.most_rows or rows) // sure_to_fit)
    trees = Tree(*(np.repeat(x[None], most_trees, axis=0) for x in blank))
    target_index = np.zeros((rows, width), np.int32)
    parts = list(_split(length[order], shared, max_rows, packing))
    for i, part in enumerate(parts):
        here = order[part]
        tree = Tree(*(x[i, ...] for x in trees))
        tree.rows[: len(here)] = here
        target_index[here] = _grow(tree, tokens[here], trained[here], shared[part], packing.block)
    return Packed(trees, np.asarray(len(parts), np.int32), target_index)


def power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def _split(
    length: np.ndarray, shared: np.ndarray, max_rows: int, packing: Packing
) -> Iterator[slice]:
    """Cuts the sorted rows into runs that each fill a micro-batch."""
    start = 0
    while start < len(length):
        window = slice(start, start + max_rows)
        nodes = np.cumsum(length[window] - shared[window]) + shared[start]
        size = int(np.searchsorted(nodes, packing.nodes, side="right"))
        size -= size % packing.rows_per_example
        yield slice(start, start + size)
        start += size


def _blank_tree(packing: Packing, width: int, max_rows: int, num_rows: int) -> Tree:
    nodes = np.zeros(packing.nodes, np.int32)
    return Tree(
        tokens=nodes,
        depth=nodes,
        first=nodes + max_rows,  # so that padding is no node's descendant
        last=nodes,
        path=np.zeros((packing.nodes // packing.block, width), np.int32),
        source=nodes,
        target=nodes,
        num_targets=np.zeros((), np.int32),
        rows=np.full(max_rows, num_rows, np.int32),
    )


def _grow(
    tree: Tree, tokens: np.ndarray, trained: np.ndarray, shared: np.ndarray, block: int
) -> np.ndarray:
    """Fills a blank tree in place, and returns its rows' `target_index`."""
    present = tokens >= 0
    new = present & (np.arange(tokens.shape[1]) >= shared[:, None])
    new[0] = present[0]
    first, depth = np.nonzero(new)
    size = len(first)
    node = np.zeros(tokens.shape, np.int32)
    node[new] = np.arange(size)
    node = np.maximum.accumulate(node, axis=0)  # a shared token is the node of the row above

    tree.tokens[:size], tree.depth[:size], tree.first[:size] = tokens[new], depth, first
    np.maximum.at(tree.last, node[present], np.nonzero(present)[0].astype(np.int32))
    tree.path[: -(-size // block)] = node[first[::block]]

    is_target = np.zeros(size, bool)
    is_target[node[trained]] = True
    count = tree.num_targets[...] = is_target.sum()
    tree.source[:count] = node[first[is_target], depth[is_target] - 1]
    tree.target[:count] = tree.tokens[:size][is_target]
    return np.where(trained, (np.cumsum(is_target) - 1)[node], 0)
