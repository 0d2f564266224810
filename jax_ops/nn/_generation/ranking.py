"""The largest few of many scores."""

import math

import jax
import jax.numpy as jnp
from jax import Array

_SMALLEST_BLOCK = 4


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    """`lax.top_k` of `[rows, n]`, which XLA would gather to one device if the rows are sharded.

    The k largest lie within the k blocks whose maxima are largest. So one pass over `x` and two
    sorts of about `sqrt(n * k)` elements find them.
    """
    rows, n = x.shape
    block = math.isqrt(n // k)
    if block < _SMALLEST_BLOCK:
        return _by_sorting(x, k)
    count = -(-n // block)
    padded = jnp.pad(x, ((0, 0), (0, count * block - n)), constant_values=-jnp.inf)
    blocks = padded.reshape(rows, count, block)
    _, chosen = _by_sorting(blocks.max(axis=2), k)
    values, at = _by_sorting(take(blocks, chosen).reshape(rows, k * block), k)
    # Padding is chosen only among other scores of -inf.
    return values, jnp.minimum(take(chosen, at // block) * block + at % block, n - 1)


def take(x: Array, indices: Array) -> Array:
    """`x[i, indices[i]]` for each row i."""
    indices = indices.reshape(indices.shape + (1,) * (x.ndim - 2))
    return jnp.take_along_axis(x, indices, axis=1, mode="clip")


def _by_sorting(x: Array, k: int) -> tuple[Array, Array]:
    negated, order = jax.lax.sort_key_val(-x, jax.lax.broadcasted_iota(jnp.int32, x.shape, 1))
    return -negated[:, :k], order[:, :k]
