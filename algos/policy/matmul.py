"""Matmuls whose operands may be bfloat16. Sums are float32, and so is a weight's gradient."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

_ROUNDED: dict[str, Any] = {"precision": "default", "preferred_element_type": jnp.float32}
_PIECE_BYTES, _FEW_TOKENS, _LARGE_WEIGHT = 2**23, 128, 2**16


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def matmul(spec: str, a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
    """`einsum(spec, a, b)`, with both operands rounded to `dtype`."""
    return _einsum(spec, a, b, dtype)


def narrowed(x: jax.Array, dtype: str) -> jax.Array:
    """An operand in `dtype` if that is smaller. Otherwise it is the same array, and no copy."""
    return x.astype(dtype) if jnp.dtype(dtype).itemsize < x.dtype.itemsize else x


def linear(x: jax.Array, weight: jax.Array, dtype: str) -> jax.Array:
    """`x @ weight.T`, for a weight that may be kept in another dtype, as a frozen one is."""
    whole = functools.partial(matmul, "ni,oi->no", dtype=dtype)
    if weight.size < _LARGE_WEIGHT:
        return whole(x, weight)
    on_cpu = functools.partial(_linear_on_cpu, dtype=dtype)
    return jnp.asarray(jax.lax.platform_dependent(x, weight, cpu=on_cpu, default=whole))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def rounded_linear(x: jax.Array, weight: jax.Array, dtype: str) -> jax.Array:
    """`x @ weight.T`, where the result and the gradient of `x` are in `dtype`, as `x` must be.

    On an accelerator, writing and reading a result in float32 takes as long as computing it.
    """
    return _rounded_product(x, weight.T, dtype)


def _rounded_product(a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
    return jnp.matmul(a, b.astype(dtype), precision="default")


def _linear_on_cpu(x: jax.Array, weight: jax.Array, dtype: str) -> jax.Array:
    """With few tokens, a CPU spends more on preparing a weight than on multiplying by it."""

    def product(weight: jax.Array) -> jax.Array:
        if dtype != "float32" or len(x) > _FEW_TOKENS // 2:
            return matmul("ni,oi->no", x, weight, dtype)
        # XLA repacks the right operand in every call, so the weight goes on the left.
        return jnp.asarray(jax.lax.optimization_barrier(matmul("oi,ni->on", weight, x, dtype)).T)

    pieces = -(-4 * weight.size // _PIECE_BYTES)
    if weight.dtype in (dtype, jnp.float32):
        return product(weight)
    if pieces < 3 or len(x) > _FEW_TOKENS:
        # Unless the conversion waits for `x`, XLA converts every layer's weights at the start. The
        # barrier keeps it inside a loop, and the sum keeps it late once the barrier is gone.
        zero = jax.lax.stop_gradient(0 * x[0, 0]).astype(dtype)
        return product(jax.lax.optimization_barrier((weight, zero))[0].astype(dtype) + zero)

    # Converting it whole would take fresh memory in every pass, at ten times the matmul's cost. XLA
    # would do just that for a slice at a traced index, so each piece has a branch of its own.
    size = -(-len(weight) // pieces)

    def piece(start: int) -> jax.Array:
        rows = weight[start : start + size].astype(dtype)
        return jnp.pad(rows, [(0, size - len(rows)), (0, 0)])

    branches = [functools.partial(piece, start) for start in range(0, len(weight), size)]
    out = jax.lax.map(lambda i: product(jax.lax.switch(i, branches)), jnp.arange(len(branches)))
    return jnp.asarray(out.swapaxes(0, 1).reshape(len(x), -1)[:, : len(weight)])


def _einsum(spec: str, a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
    a, b = a.astype(dtype), b.astype(dtype)
    if dtype == "float32":  # or accelerators would round
        return jnp.einsum(spec, a, b, precision="highest")
    plain = functools.partial(jnp.einsum, spec, **_ROUNDED)
    on_cpu = functools.partial(_in_plain_order, spec)
    return jnp.asarray(jax.lax.platform_dependent(a, b, cpu=on_cpu, default=plain))


def _in_plain_order(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiplies as XLA's CPU kernels for bfloat16 need, with the summed axes last on the left."""
    a_axes, b_axes, out_axes = spec.replace("->", ",").split(",")
    batch = [x for x in a_axes if x in b_axes and x in out_axes]
    summed = [x for x in a_axes if x not in out_axes]
    if a_axes[-1] not in summed and b.size < a.size:  # the smaller is transposed sooner
        a, b = b, a
        a_axes, b_axes = b_axes, a_axes
    rows = [x for x in a_axes if x not in b_axes]
    columns = [x for x in b_axes if x not in a_axes]

    left = batch + rows + summed
    a = _transposed(a, [a_axes.index(x) for x in left])
    numbers: Any = [
        [[axes.index(x) for x in xs] for axes in (left, b_axes)] for xs in (summed, batch)
    ]
    out: jax.Array = jax.lax.optimization_barrier(jax.lax.dot_general(a, b, numbers, **_ROUNDED))
    result = batch + rows + columns
    return out.transpose([result.index(x) for x in out_axes])


def _transposed(x: jax.Array, order: list[int]) -> jax.Array:
    """Transposes in memory. If only the layout differed, XLA would multiply in float32."""
    if order == sorted(order):
        return jnp.asarray(jax.lax.optimization_barrier(x))
    x = x.transpose(order)
    return jnp.asarray(jax.lax.optimization_barrier(x.ravel())).reshape(x.shape)


_Operands = tuple[jax.Array, jax.Array]


def _forward(spec: str, a: jax.Array, b: jax.Array, dtype: str) -> tuple[jax.Array, _Operands]:
    return _einsum(spec, a, b, dtype), (a, b)


def _backward(spec: str, dtype: str, operands: _Operands, d_out: jax.Array) -> _Operands:
    # Automatic differentiation would multiply in float32 and round the gradients to `dtype`.
    (a, b), (a_axes, b_axes, out_axes) = operands, spec.replace("->", ",").split(",")
    return (
        _einsum(f"{out_axes},{b_axes}->{a_axes}", d_out, b, dtype).astype(a.dtype),
        _einsum(f"{out_axes},{a_axes}->{b_axes}", d_out, a, dtype).astype(b.dtype),
    )


matmul.defvjp(_forward, _backward)


def _rounded_forward(x: jax.Array, weight: jax.Array, dtype: str) -> tuple[jax.Array, _Operands]:
    return _rounded_product(x, weight.T, dtype), (x, weight)


def _rounded_backward(dtype: str, operands: _Operands, d_out: jax.Array) -> _Operands:
    x, weight = operands
    d_weight = _einsum("no,ni->oi", d_out, x, dtype).astype(weight.dtype)
    return _rounded_product(d_out, weight, dtype), d_weight


rounded_linear.defvjp(_rounded_forward, _rounded_backward)
