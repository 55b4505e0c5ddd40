import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support.models import relative_error
from turnax.algos.packing.tree import TreePacking, pack_tree
from turnax.algos.policy.attention import within_window
from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.inputs import View
from turnax.algos.policy.kv_pool import KV, empty_pool, written
from turnax.algos.policy.matmul import linear, matmul
from turnax.algos.policy.pooled_attention import attend_pooled
from turnax.algos.policy.tree_attention import attend_tree

BLOCKS, TOKENS, HEADS, KV_HEADS, D, LISTED = 5, 7, 4, 2, 8, 23
RNG = np.random.default_rng(0)
QUERIES, COTANGENT = RNG.standard_normal((2, BLOCKS, TOKENS, HEADS, D), np.float32)
POOL = KV(*RNG.standard_normal((2, KV_HEADS, BLOCKS * TOKENS, D), np.float32))
PREFIX = KV(*RNG.standard_normal((2, KV_HEADS, 11, D), np.float32))


def random_view():
    """A token sees itself and some other slots, and nothing sees the end of the list."""
    own = np.arange(BLOCKS * TOKENS).reshape(BLOCKS, TOKENS)
    others = [RNG.permutation(np.setdiff1d(own, block))[: LISTED - TOKENS] for block in own]
    visible = (RNG.random((BLOCKS, TOKENS, LISTED)) < 0.5) & (np.arange(LISTED) < 17)
    visible |= np.eye(TOKENS, LISTED, dtype=bool)
    slots = jnp.hstack([own, np.array(others)])
    return View(slots, slots, jnp.array(visible), jnp.array(own % 17 - 3))


VIEW = random_view()


def plain(queries, pool, view, prefix, compute):
    def block(q, slots, visible, start):
        k, v = (x[:, slots] for x in pool)
        if prefix is not None:
            k, v = jnp.hstack([k, prefix.keys]), jnp.hstack([v, prefix.values])
            visible = jnp.hstack([visible, jnp.arange(prefix.keys.shape[1]) >= start[:, None]])
        k, v = (jnp.repeat(x, HEADS // KV_HEADS, axis=0) for x in (k, v))
        scores = jnp.where(visible, jnp.einsum("qhd,hkd->hqk", q, k) / D**0.5, -jnp.inf)
        return jnp.einsum("hqk,hkd->qhd", jax.nn.softmax(scores), v)

    return jax.vmap(block)(queries, view.slots, view.visible, view.prefix_start)


def both_ways(attention, prefix, compute=None):
    def run(*inputs):
        out, backward = jax.vjp(
            lambda q, own, shared: attention(q, own, VIEW, shared, compute), *inputs
        )
        return out, backward(COTANGENT)

    return jax.jit(run)(QUERIES, POOL, prefix)


@pytest.mark.parametrize(("tile", "prefix"), [(3, PREFIX), (5, None), (64, PREFIX)])
def test_chunks_give_plain_attention_and_its_gradient(tile, prefix):
    actual = both_ways(attend_pooled, prefix, ComputeConfig(tile=tile))
    assert relative_error(actual, both_ways(plain, prefix)) < 1e-6


def tree_view(groups, window=None):
    """Groups of three rows of 64 tokens, which share their first 20."""
    rng = np.random.default_rng(0)
    tokens = rng.integers(50, size=(groups, 3, 64))
    tokens[..., :20] = tokens[:, :1, :20]
    tokens = tokens.reshape(-1, 64)
    trained = np.broadcast_to(np.arange(64) > 0, tokens.shape)
    inputs = pack_tree(tokens, trained, TreePacking(160 * groups, 16)).micro_batch(0).inputs()
    return within_window(inputs.view, inputs.positions, window, 11) if window else inputs.view


@pytest.mark.parametrize(
    ("kernel", "prefix", "window"),
    [("xla", None, None), ("xla", PREFIX, 30), ("cudnn", PREFIX, 30), ("splash", PREFIX, None)],
)
def test_each_kernel_for_trees_gives_the_same_attention_and_gradient(
    monkeypatch, kernel, prefix, window
):
    attention = jax.nn.dot_product_attention  # whose own XLA version stands in for cuDNN
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *x, implementation, **rest: attention(*x, **rest)
    )
    view, rng = tree_view(2, window), np.random.default_rng(1)
    queries, cotangent = rng.standard_normal((2, 20, 16, HEADS, D), np.float32)
    pool, is_real = (
        KV(*rng.standard_normal((2, KV_HEADS, 320, D), np.float32)),
        view.visible.any(-1),
    )

    @jax.jit(static_argnums=0)
    def run(attention):
        def out(q, own, shared):
            compute = ComputeConfig(tree_attention=kernel)
            return attention(q, own, view, shared, compute) * is_real[..., None, None]

        result, backward = jax.vjp(out, *jax.tree.map(jnp.array, (queries, pool, prefix)))
        return result, backward(cotangent)

    assert relative_error(run(attend_tree), run(attend_pooled)) < 1e-5


@pytest.mark.parametrize("outputs", [24, 40, 56])
def test_a_bfloat16_product_rounds_its_operands_and_nothing_else(outputs):
    shapes = (32, 40), (outputs, 40), (32, outputs)
    rng = np.random.default_rng(0)
    a, b, d_out = (rng.standard_normal(shape, np.float32) for shape in shapes)
    out, backward = jax.vjp(lambda a, b: matmul("ni,oi->no", a, b, "bfloat16"), a, b)
    results = out, *backward(d_out)
    a, b, d_out = (x.astype(jnp.bfloat16).astype(np.float64) for x in (a, b, d_out))
    assert relative_error(results, (a @ b.T, d_out @ b, d_out.T @ a)) < 1e-6


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_writing_to_the_cache_needs_no_copy_of_it(dtype):
    pool, new = empty_pool((2, 10_000, 8), dtype), KV(*np.ones((2, 2, 3, 8), np.float32))
    write = jax.jit(written, donate_argnums=0).lower(pool, np.arange(3), new).compile()
    assert write.memory_analysis().temp_size_in_bytes < pool.keys.nbytes / 10


def test_a_large_frozen_weight_is_converted_in_pieces():
    rng = np.random.default_rng(0)
    x, weight = rng.random((3, 1024), np.float32), rng.random((7001, 1024)).astype(jnp.bfloat16)
    product = jax.jit(linear, static_argnums=2).lower(x, weight, "float32").compile()
    assert relative_error(product(x, weight), x @ weight.astype(np.float32).T) < 1e-6
    assert product.memory_analysis().temp_size_in_bytes < 4 * weight.size / 3
