import jax
import numpy as np
import pytest

from turnax.algos.packing import Packing, pack


@pytest.mark.parametrize("seed", range(20))
def test_every_trained_token_follows_exactly_its_own_history(seed):
    rng = np.random.default_rng(seed)
    rows_per_example, width = int(rng.integers(1, 3)), 12
    tokens = (rng.random((24, width)) < 0.15).astype(np.int32)  # long common starts
    trained = (rng.random(tokens.shape) < 0.5) & (np.arange(width) < rng.integers(0, 13, (24, 1)))
    trained[:, 0] = False
    packed = pack(tokens, trained, Packing(nodes=32, block=4, rows_per_example=rows_per_example))

    seen = []
    for i in range(packed.num_trees):
        tree = jax.tree.map(lambda x, i=i: x[i], packed.trees)
        rows = tree.rows[tree.rows < len(tokens)]
        seen += rows.tolist()
        assert (
            rows.reshape(-1, rows_per_example) % rows_per_example == np.arange(rows_per_example)
        ).all()
        for row in rows:
            for position in np.flatnonzero(trained[row]):
                target = packed.target_index[row, position]
                node = tree.source[target]
                ancestors = np.flatnonzero(tree.first[node] <= tree.last[: node + 1])
                assert target < tree.num_targets
                assert tree.target[target] == tokens[row, position]
                assert tree.tokens[ancestors].tolist() == tokens[row, :position].tolist()
                assert tree.depth[ancestors].tolist() == list(range(position))
    assert len(seen) == len(set(seen))
    assert set(seen) >= set(np.flatnonzero(trained.any(1)))


def test_a_shared_start_is_stored_once_and_only_trained_tokens_are_targets():
    tokens = np.array([[7] * 10 + [i, i] for i in range(4)])
    trained = np.broadcast_to(np.arange(12) >= 10, tokens.shape)
    packed = pack(tokens, trained, Packing(nodes=32, block=4))
    assert packed.num_trees == 1
    assert (packed.trees.first[0] < 4).sum() == 10 + 4 * 2
    assert packed.trees.num_targets[0] == 4 * 2
