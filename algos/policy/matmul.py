"""Matmuls whose operands may be bfloat16. Sums, results and gradients are float32."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

_ROUNDED: dict[str, Any] = {"precision": "default", "preferred_element_type": jnp.float32}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def matmul(spec: str, a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
    """`einsum(spec, a, b)`, with both operands rounded to `dtype`."""
    return _einsum(spec, a, b, dtype)


def _einsum(spec: str, a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
    a, b = a.astype(dtype), b.astype(dtype)
    if dtype == "float32":  # or accelerators would round
        return jnp.einsum(spec, a, b, precision="highest")
    plain = functools.partial(jnp.einsum, spec, **_ROUNDED)
    on_cpu = functools.partial(_in_plain_order, spec)
    return jnp.asarray(jax.lax.platform_dependent(a, b, cpu=on_cpu, default=plain))


def _in_plain_order(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """XLA's CPU kernels for bfloat16 sum over the last axes of `a` only, and otherwise fail as they
    run. The barriers keep it from folding a transpose into the product.
    """
    a_axes, b_axes, out_axes = spec.replace("->", ",").split(",")
    batch = [x for x in a_axes if x in b_axes and x in out_axes]
    summed = [x for x in a_axes if x not in out_axes]
    rows, columns = [x for x in a_axes if x not in b_axes], [x for x in b_axes if x not in a_axes]
    left, result = batch + rows + summed, batch + rows + columns
    a = jax.lax.optimization_barrier(a.transpose([a_axes.index(x) for x in left]))
    numbers: Any = [
        [[axes.index(x) for x in xs] for axes in (left, b_axes)] for xs in (summed, batch)
    ]
    out: jax.Array = jax.lax.optimization_barrier(jax.lax.dot_general(a, b, numbers, **_ROUNDED))
    return out.transpose([result.index(x) for x in out_axes])


_Operands = tuple[jax.Array, jax.Array]


def _forward(spec: str, a: jax.Array, b: jax.Array, dtype: str) -> tuple[jax.Array, _Operands]:
    return _einsum(spec, a, b, dtype), (a, b)


def _backward(spec: str, dtype: str, operands: _Operands, d_out: jax.Array) -> _Operands:
    # Automatic differentiation would multiply in float32 and round the gradients to `dtype`.
    (a, b), (a_axes, b_axes, out_axes) = operands, spec.replace("->", ",").split(",")
    return (
        _einsum(f"{out_axes},{b_axes}->{a_axes}", d_out, b, dtype),
        _einsum(f"{out_axes},{a_axes}->{b_axes}", d_out, a, dtype),
    )


matmul.defvjp(_forward, _backward)
