"""Attention of one source's beams to its cache, in plain `jax.numpy`."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jax_ops._kv_cache import table
from jax_ops._primitive import Arrays

# The dtype of a bias or mask that was not given. An empty array would do, but XLA in JAX 0.11
# crashes on one that a `shard_map` saves for its backward pass.
ABSENT = jnp.int8

_einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)


def attend(
    query: Array,  # [beams, rows, heads, dim]
    key: Array,  # [stored, capacity, kv_heads, dim]
    value: Array,
    entries: Array,  # [beams, capacity]
    length: Array,
    valid: Array,  # [beams]
    bias: Array,  # Broadcasts to [beams, heads, rows, capacity].
    mask: Array,
    *,
    later_rows: Array | int = 0,  # How many rows of the whole query follow these.
    scale: float,
    left: int | None,
    right: int | None,
) -> Arrays:
    beams, rows, heads, dim = query.shape
    stored, capacity, kv_heads, _ = key.shape
    if 0 in query.shape:
        return [query]
    every_score = (beams, heads, rows, capacity)

    def grouped(x: Array) -> Array:
        """Scores as [stored, beams that share it, kv_heads, heads that share it, rows, slots]."""
        shape = (stored, beams // stored, kv_heads, heads // kv_heads, rows, capacity)
        return jnp.broadcast_to(x, every_score).reshape(shape)

    seen = table.visible(entries, length)[:, None, None] & _in_window(
        rows, capacity, length - later_rows, left, right
    )
    if mask.dtype != ABSENT:
        seen &= mask
    if bias.dtype != ABSENT:
        seen &= bias != -jnp.inf
    seen = grouped(seen)

    # A weight of zero does not hide a NaN, and queries that share a slot may not all see it. So
    # the products get finite numbers, and the queries that see any other are spoiled at the end.
    key, value = table.read(entries, key), table.read(entries, value)
    finite = jnp.all(jnp.isfinite(key) & jnp.isfinite(value), axis=-1, keepdims=True)
    dtype = query.dtype if query.dtype == key.dtype else jnp.float32
    key, value = (jnp.where(finite, x, 0).astype(dtype) for x in (key, value))
    spoiled = jnp.any(seen & ~finite.transpose(0, 3, 2, 1)[:, :, :, None, None], -1, keepdims=True)
    spoiled |= ~valid.reshape(stored, -1, 1, 1, 1, 1)

    queries = query.astype(dtype).reshape(stored, -1, rows, kv_heads, heads // kv_heads, dim)
    # Asked for in the product's own order. In another, XLA would transpose a copy of a whole bias.
    scores = scale * _einsum(
        "skbgrd,sckd->skbgrc", queries.transpose(0, 3, 1, 4, 2, 5), key
    ).swapaxes(1, 2)
    if bias.dtype != ABSENT:
        scores += grouped(bias.astype(jnp.float32))
    peak = jnp.max(lax.stop_gradient(scores), -1, keepdims=True, where=seen, initial=-jnp.inf)
    weights = jnp.where(seen, jnp.exp(jnp.where(seen, scores - peak, 0)), 0)
    total = jnp.sum(weights, -1, keepdims=True)
    total = jnp.where(spoiled, jnp.nan, jnp.where(total == 0, 1, total))
    out = _einsum("sbkgrc,sckd->sbkgrd", weights.astype(dtype), value) / total
    return [out.transpose(0, 1, 4, 2, 3, 5).reshape(query.shape).astype(query.dtype)]


def _in_window(
    rows: int, capacity: int, length: Array, left: int | None, right: int | None
) -> Array:
    shape = (1, 1, rows, capacity)
    own_slot = length - rows + lax.broadcasted_iota(jnp.int32, shape, 2)
    ahead = lax.broadcasted_iota(jnp.int32, shape, 3) - own_slot
    inside = jnp.ones(shape, bool)
    if left is not None:
        inside &= ahead >= -left
    if right is not None:
        inside &= ahead <= right
    return inside
