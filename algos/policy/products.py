"""Matrix products whose operands may be bfloat16. Sums, results and gradients are float32."""

import functools

import jax
import jax.numpy as jnp


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def product(spec: str, a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
    """`einsum(spec, a, b)`, with both operands rounded to `dtype`."""
    return _einsum(spec, a, b, dtype)


def _einsum(spec: str, a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
    return jnp.einsum(
        spec,
        a.astype(dtype),
        b.astype(dtype),
        precision="highest" if dtype == "float32" else "default",  # or accelerators would round
        preferred_element_type=jnp.float32,
    )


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


product.defvjp(_forward, _backward)
