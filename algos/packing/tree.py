"""Packs rows into fixed-size micro-batches in which a common start is stored once.

Sorted rows form a tree of tokens: a row shares its start with the row before it, and adds nodes
for the rest. That covers a group's prompt, and any turns in which its members agreed. A token
attends to its ancestors. In the order in which nodes are added, every ancestor of a block of nodes
is in the block or on the path to its first node, so a block reads at most one row's length of keys.

A recurrence takes a block as one run of tokens. For it, rows share only whole blocks, and each is
padded to the end of its last.

This is index arithmetic on the host. Shapes depend on `TreePacking` and the input's shape alone.
"""

import dataclasses
import operator
from collections.abc import Iterator
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from turnax.algos.packing.packed import Packed
from turnax.algos.policy.inputs import Ancestry, Inputs, View


@dataclasses.dataclass(frozen=True)
class TreePacking:
    nodes: int  # tokens in a micro-batch: whole blocks, and enough for `rows_per_example` full rows
    block: int  # tokens that attend as one block
    rows_per_example: int = 1  # this many neighbouring rows stay in one micro-batch, as a pair must
    most_rows: int | None = None  # that have a trained token; by default all may
    whole_blocks: bool = False  # whether rows branch only where a block ends

    def __post_init__(self) -> None:
        if self.nodes % self.block:
            raise ValueError(f"{self.nodes} nodes are not whole blocks of {self.block}")


class Tree(NamedTuple):
    """One micro-batch. Node j is an ancestor of node i ≥ j if `first[i] <= last[j]`."""

    tokens: np.ndarray  # [N]
    depth: np.ndarray  # [N]
    first: np.ndarray  # [N] the first and ...
    last: np.ndarray  # [N] ... the last of the micro-batch's rows that pass through the node
    path: np.ndarray  # [B, T] the ancestors of each block's first node, by depth
    source: np.ndarray  # [M] for each trained node, its parent ...
    target: np.ndarray  # [M] ... and its token
    num_targets: np.ndarray  # []
    rows: np.ndarray  # the batch's rows that are here, then an index past the last row
    parents: np.ndarray | None = None  # [B] as in `Inputs`, if rows share only whole blocks

    def inputs(self) -> Inputs:
        """Lets each block read its own nodes, and then the path to its first."""
        chex.assert_equal_shape([self.tokens, self.depth, self.first, self.last])
        blocks, width = self.path.shape
        tokens = jnp.reshape(self.tokens, (blocks, -1))
        depth = jnp.reshape(self.depth, tokens.shape)
        first = jnp.reshape(self.first, tokens.shape)
        last = jnp.reshape(self.last, tokens.shape)

        own = jnp.arange(tokens.size).reshape(tokens.shape)
        slots = jnp.hstack([own, self.path])
        is_on_path = jnp.arange(width) < depth[:, :1]
        is_listed = jnp.hstack([jnp.ones_like(own, bool), is_on_path])
        is_earlier = slots[:, None] <= own[..., None]
        shares_a_row = first[..., None] <= last.ravel()[slots][:, None]
        visible = is_listed[:, None] & is_earlier & shares_a_row

        view = View(slots, depth.ravel()[slots], visible, ancestry=Ancestry(first, last, depth))
        return Inputs(tokens, depth, view, parents=self.parents)  # type: ignore[arg-type]

    def origins(self) -> tuple[jax.Array, jax.Array]:
        """Of the rows that pass through a node, the first is one of the longest."""
        row = jnp.take(self.rows, self.first, mode="clip")
        return row.reshape(len(self.path), -1), jnp.reshape(self.depth, (len(self.path), -1))


def pack_tree(tokens: np.ndarray, trained: np.ndarray, packing: TreePacking) -> Packed:
    """Packs `[R, T]` tokens, each row as far as its last `trained` token."""
    chex.assert_rank(tokens, 2)
    chex.assert_equal_shape([tokens, trained])
    unit, given_width = packing.block if packing.whole_blocks else 1, tokens.shape[1]
    tokens, trained = (np.pad(x, [(0, 0), (0, -given_width % unit)]) for x in (tokens, trained))
    rows, width = tokens.shape
    rows_per_example = packing.rows_per_example
    if packing.nodes < rows_per_example * width:
        raise ValueError(
            f"{packing.nodes} nodes cannot hold {rows_per_example} rows of {width} tokens"
        )
    tokens, length = _up_to_last_trained(tokens, trained, unit)
    order, shared = _sorted_rows(tokens, length, rows_per_example)
    shared -= shared % unit

    max_rows = min(rows, max(packing.nodes // 8 // rows_per_example, 1) * rows_per_example)
    sure_to_fit = min(max_rows, packing.nodes // (rows_per_example * width) * rows_per_example)
    most_trees = -(-(packing.most_rows or rows) // sure_to_fit)
    blank = _blank_tree(packing, width, max_rows, rows)
    trees = jax.tree.map(lambda x: np.repeat(x[None], most_trees, axis=0), blank)

    target_index = np.zeros((rows, width), np.int32)
    parts = list(_split(length[order], shared, max_rows, packing))
    for i, part in enumerate(parts):
        here = order[part]
        tree = jax.tree.map(operator.itemgetter((i, ...)), trees)
        tree.rows[: len(here)] = here
        target_index[here] = _fill_tree(tree, tokens[here], trained[here], shared[part])
    return Packed(trees, np.asarray(len(parts), np.int32), target_index[:, :given_width])


def count_nodes(tokens: np.ndarray, trained: np.ndarray) -> int:
    """Counts the tokens that one tree of these `[R, T]` rows would hold."""
    tokens, length = _up_to_last_trained(tokens, trained)
    _, shared = _sorted_rows(tokens, length, 1)
    return int(length.sum() - shared[1:].sum())


def _up_to_last_trained(
    tokens: np.ndarray, trained: np.ndarray, unit: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows with −1 after each one's last trained token, and their lengths.

    A length is rounded up to a multiple of `unit`.
    """
    positions = np.arange(tokens.shape[1], dtype=np.int32)
    length = np.max(trained * (positions + 1), axis=1)
    length += -length % unit
    return np.where(positions < length[:, None], tokens, -1).astype(np.int32), length


def _sorted_rows(
    tokens: np.ndarray, length: np.ndarray, rows_per_example: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sorts the rows of the examples that are not empty, and counts what neighbours share."""
    examples = np.arange(len(tokens)).reshape(-1, rows_per_example)
    examples = examples[length[examples].any(1)]
    as_bytes = tokens[examples[:, 0]].view(f"V{tokens[0].nbytes}").ravel()
    order = examples[np.argsort(as_bytes, kind="stable")].ravel()
    same = (tokens[order] == np.roll(tokens[order], 1, axis=0)) & (tokens[order] >= 0)
    return order, np.logical_and.accumulate(same, axis=1).sum(1)


def _split(
    length: np.ndarray, shared: np.ndarray, max_rows: int, packing: TreePacking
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


def _blank_tree(packing: TreePacking, width: int, max_rows: int, num_rows: int) -> Tree:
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
        parents=np.full(packing.nodes // packing.block, -1, np.int32)
        if packing.whole_blocks
        else None,
    )


def _fill_tree(
    tree: Tree, tokens: np.ndarray, trained: np.ndarray, shared: np.ndarray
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

    tree.tokens[:size] = tokens[new]
    tree.depth[:size] = depth
    tree.first[:size] = first
    np.maximum.at(tree.last, node[present], np.nonzero(present)[0].astype(np.int32))
    block = len(tree.tokens) // len(tree.path)
    tree.path[: -(-size // block)] = node[first[::block]]
    if tree.parents is not None:
        parents = node[first[::block], depth[::block] - 1] // block
        tree.parents[: len(parents)] = np.where(depth[::block] > 0, parents, -1)

    is_target = np.zeros(size, bool)
    is_target[node[trained]] = True
    count = tree.num_targets[...] = is_target.sum()
    tree.source[:count] = node[first[is_target], depth[is_target] - 1]
    tree.target[:count] = tree.tokens[:size][is_target]
    return np.where(trained, (np.cumsum(is_target) - 1)[node], 0)
