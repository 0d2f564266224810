"""Narrows rows of scores to their likeliest tokens, and draws from them."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops.nn._generation.ranking import top_k


def keep_likeliest(scores: Array, count: int, mass: Array, fewest: int = 1) -> Array:
    """Top-k of `count`, unless that is 0, then top-p of `mass` among what is left."""

    def keep(count: int) -> Array:
        count = min(max(count, fewest), scores.shape[1])
        best, _ = top_k(scores, count)
        probabilities = jax.nn.softmax(best)
        mass_above = jnp.cumsum(probabilities, axis=1) - probabilities
        kept = (mass_above < mass) | (mass == 1) | (jnp.arange(count)[None] < fewest)
        least = jnp.where(kept, best, jnp.inf).min(axis=1, keepdims=True)
        return jnp.where(scores < least, -jnp.inf, scores)

    if count:
        return keep(count)
    # Sorting the whole vocabulary is too slow to do for nothing.
    return jax.lax.cond(mass < 1, lambda: keep(scores.shape[1]), lambda: scores)


def with_noise(scores: Array, key: Array | None, step: Array) -> Array:
    """The largest of these are a sample without replacement from softmax(scores)."""
    if key is None:
        return scores
    return scores + jax.random.gumbel(jax.random.fold_in(key, step), scores.shape, scores.dtype)
