"""The critic: a linear head on the policy's last hidden state, so the two share every layer."""

import jax
import jax.numpy as jnp

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.transformer import Variables

VALUE_HEAD = "value_head"  # its collection, beside `params` and `lora`


def init_value_head(arch: Architecture) -> Variables:
    return {VALUE_HEAD: {"weight": jnp.zeros(arch.width, jnp.float32), "bias": jnp.float32(0)}}


def predict_values(head: Variables, hidden: jax.Array) -> jax.Array:
    """The state is normalised first. Pretrained models' differ widely in size, and this way one
    learning rate suits them all.
    """
    unit = hidden * jax.lax.rsqrt(jnp.square(hidden).mean(-1, keepdims=True) + 1e-6)
    return jnp.asarray((unit * head["weight"]).sum(-1) + head["bias"])
