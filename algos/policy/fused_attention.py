"""`attend` through an accelerator's own kernel: cuDNN's on GPUs, and splash attention on TPUs.

These kernels take one sequence of queries, one of keys and a mask, so they suit training, where
the pool holds the queries' own keys and no others. Splash attention skips the mask's empty tiles.
"""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

from turnax.algos.policy.architecture import ComputeConfig
from turnax.algos.policy.attention import KV, SAVED, View

_TILE = 128


def attend_fused(
    queries: jax.Array, pool: KV, view: View, prefix: KV | None, compute: ComputeConfig
) -> jax.Array:
    assert compute.fused_attention is not None
    blocks, tokens, heads, d = queries.shape
    size = blocks * tokens
    places = jnp.arange(size).reshape(blocks, tokens, 1), view.slots[:, None]
    mask = jnp.zeros((size, size), bool).at[places].max(view.visible)
    if prefix is not None:
        pool = KV(*map(jnp.hstack, zip(pool, prefix, strict=True)))
        start = jnp.zeros(size, int) if view.prefix_start is None else view.prefix_start.ravel()
        mask = jnp.hstack([mask, jnp.arange(prefix.keys.shape[1]) >= start[:, None]])

    q = (queries * d**-0.5).reshape(size, heads, d).swapaxes(0, 1)
    q, k, v = (jnp.pad(x, [(0, 0), (0, -x.shape[1] % _TILE), (0, 0)]) for x in (q, *pool))
    mask = jnp.pad(mask, [(0, -n % _TILE) for n in mask.shape])
    mask |= jnp.eye(len(mask), mask.shape[1], dtype=bool)  # or padding would give NaN
    out = KERNELS[compute.fused_attention](*(x.astype(compute.dtype) for x in (q, k, v)), mask)
    return out[:, :size].swapaxes(0, 1).reshape(queries.shape).astype(jnp.float32)


def _cudnn(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> jax.Array:
    q, k, v = (x.swapaxes(0, 1) for x in (q, k, v))
    out = jax.nn.dot_product_attention(q, k, v, mask=mask, scale=1, implementation=implementation)
    return out.swapaxes(0, 1)


def _splash(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, interpret: bool = False
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu.splash_attention import make_splash_mha_single_device

    kernel = make_splash_mha_single_device(
        mask[None], residual_checkpoint_name=SAVED, interpret=interpret
    )
    # JAX turns this flag into a traced array, and then branches on it to name a profiler scope.
    kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=None)
    return jnp.asarray(kernel(q, k, v))


# ([heads, queries, d], [kv_heads, keys, d], the same, [queries, keys]) -> [heads, queries, d]
KERNELS: dict[str, Callable[..., jax.Array]] = {"cudnn": _cudnn, "splash": _splash}
