"""Attention for training on an accelerator: one micro-batch's tree, as one masked sequence.

The prefix comes first among the keys, and then the nodes. A node sees only keys that come before
it, so the mask lies within a causal one. cuDNN and splash attention never store the scores.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from turnax.algos.policy.compute import SAVED, ComputeConfig
from turnax.algos.policy.inputs import View
from turnax.algos.policy.kv_pool import KV
from turnax.algos.policy.matmul import matmul
from turnax.algos.policy.pooled_attention import masked
from turnax.algos.sizes import next_multiple

_LANES = 128  # both libraries want lengths that are multiples of this
_SPLASH_BLOCKS = 512, 256, 128  # tokens. The largest that divides both lengths is used


def attend_tree(
    queries: jax.Array, pool: KV, view: View, prefix: KV | None, compute: ComputeConfig
) -> jax.Array:
    """The pool must hold the `[B, Q, H, E]` queries' own keys, and no others."""
    assert compute.tree_attention is not None
    *_, heads, head_dim = queries.shape
    q = (queries * head_dim**-0.5).reshape(-1, heads, head_dim).swapaxes(0, 1)
    if prefix is not None:
        pool = KV(*map(jnp.hstack, zip(prefix, pool, strict=True)))
    mask = tree_mask(view, prefix_length=pool.keys.shape[1] - q.shape[1])
    out = _KERNELS[compute.tree_attention](q, pool, mask, compute)
    return jnp.asarray(checkpoint_name(out.swapaxes(0, 1).reshape(queries.shape), SAVED))


def tree_mask(view: View, prefix_length: int) -> jax.Array:
    """Says which of the `[P + N]` keys each of the `[N]` nodes sees. Padding sees itself."""
    assert view.ancestry is not None
    first, last, depth = (x.ravel() for x in view.ancestry)
    order = jnp.arange(len(first))
    is_ancestor = (order < order[:, None]) & (first[:, None] <= last)
    sees_node = is_ancestor | (order == order[:, None])
    mask = jnp.pad(sees_node, [(0, 0), (prefix_length, 0)], constant_values=True)
    if view.prefix_start is None:
        return mask
    positions = jnp.append(jnp.arange(prefix_length), prefix_length + depth)
    return mask & (positions >= view.prefix_start.reshape(-1, 1))


def _in_xla(q: jax.Array, pool: KV, mask: jax.Array, compute: ComputeConfig) -> jax.Array:
    """Takes a tile of the `[H, N, E]` queries at a time, with only the keys up to its end."""

    @functools.partial(jax.checkpoint, prevent_cse=False)  # so that no scores are kept
    def attend(q: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array) -> jax.Array:
        grouped = q.reshape(len(keys), -1, q.shape[-1])
        scores = masked(matmul("gqe,gke->gqk", grouped, keys, compute.dtype), mask)
        out = matmul("gqk,gke->gqe", jax.nn.softmax(scores), values, compute.dtype)
        return out.reshape(q.shape)

    nodes, keys = mask.shape
    tiles = []
    for start in range(0, nodes, compute.tile):
        own = slice(start, start + compute.tile)
        seen = slice(keys - nodes + own.stop)
        tiles.append(attend(q[:, own], pool.keys[:, seen], pool.values[:, seen], mask[own, seen]))
    return jnp.hstack(tiles)


def _in_cudnn(q: jax.Array, pool: KV, mask: jax.Array, compute: ComputeConfig) -> jax.Array:
    """Gives the prefix queries too, since cuDNN skips what is not causal only in a square."""
    nodes, keys = mask.shape
    size = next_multiple(keys, _LANES)
    around_nodes = keys - nodes, size - keys
    square = jnp.pad(mask, [around_nodes, (0, size - keys)]) | jnp.eye(size, dtype=bool)

    def padded(x: jax.Array, padding: tuple[int, int]) -> jax.Array:
        return jnp.pad(x, [(0, 0), padding, (0, 0)]).swapaxes(0, 1)[None].astype(compute.dtype)

    out = jax.nn.dot_product_attention(
        padded(q, around_nodes),
        padded(pool.keys, (0, size - keys)),
        padded(pool.values, (0, size - keys)),
        mask=square[None, None],
        scale=1.0,
        is_causal=True,
        implementation="cudnn",
    )
    return out[0, keys - nodes : keys].swapaxes(0, 1).astype(q.dtype)


def _in_splash(q: jax.Array, pool: KV, mask: jax.Array, compute: ComputeConfig) -> jax.Array:
    """Splash attention skips the blocks in which the mask is false throughout."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    sizes = [next_multiple(size, _LANES) for size in mask.shape]
    block = next(x for x in _SPLASH_BLOCKS if sizes[0] % x == sizes[1] % x == 0)
    names = "q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"
    blocks: dict[str, Any] = {f"block_{name}": block for name in names}
    padding = [(0, size - own) for size, own in zip(sizes, mask.shape, strict=True)]
    whole = jnp.pad(mask, padding).at[len(mask) :, 0].set(True)

    def padded(x: jax.Array, rows: tuple[int, int]) -> jax.Array:
        return jnp.pad(x, [(0, 0), rows, (0, -x.shape[-1] % _LANES)]).astype(compute.dtype)

    def run(interpret: bool, q: jax.Array, keys: jax.Array, values: jax.Array) -> Any:
        kernel = splash.make_splash_mha_single_device(
            whole[None], block_sizes=splash.BlockSizes(**blocks), interpret=interpret
        )
        # The library's own `jit` has made this flag a tracer, on which its call then branches.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
        return kernel(q, keys, values)

    out = jax.lax.platform_dependent(
        padded(q, padding[0]),
        *(padded(x, padding[1]) for x in pool),
        tpu=functools.partial(run, False),
        default=functools.partial(run, True),
    )
    return jnp.asarray(out[:, : len(mask), : q.shape[-1]], q.dtype)


_KERNELS = {"xla": _in_xla, "cudnn": _in_cudnn, "splash": _in_splash}
