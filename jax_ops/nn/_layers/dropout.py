"""Dropout."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array


def dropout(x: Array, rate: float, rngs: nnx.Rngs | None) -> Array:
    """Only a call that brings `rngs` drops anything, so models hold no state but their weights."""
    if rngs is None or rate == 0:
        return x
    return jnp.where(jax.random.bernoulli(rngs.dropout(), rate, x.shape), 0, x / (1 - rate))
