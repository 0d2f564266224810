"""Finds given runs of tokens at the end of what has been written."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.nn._generation.settings import Phrase

_ANY = -1


def ends_with(sequences: Array, length: Array, phrases: Sequence[Phrase]) -> Array:
    """`[..., phrases]`: whether the first `length` tokens of each sequence end with each phrase."""
    longest = max(map(len, phrases))
    table = np.array([(_ANY,) * (longest - len(p)) + p for p in phrases], np.int32)
    columns = length - longest + jnp.arange(longest)
    tail = jnp.where(columns < 0, _ANY, jnp.take(sequences, columns, axis=-1, mode="clip"))
    return ((tail[..., None, :] == table) | (table == _ANY)).all(axis=-1)


def add_biases(
    scores: Array,
    sequences: Array,
    length: Array,
    padding: Array,
    biases: Sequence[tuple[Phrase, float]],
) -> Array:
    """Adds each phrase's bias to its last token, in the rows that end with its others."""
    phrases, amounts = zip(*biases, strict=True)
    applies = ends_with(sequences, length, [phrase[:-1] for phrase in phrases])
    # transformers passes over a phrase that is longer than the row so far, even by one token.
    applies &= np.array([len(phrase) for phrase in phrases]) <= length - padding
    last = np.array([phrase[-1] for phrase in phrases], np.int32)
    return scores.at[:, last].add(jnp.where(applies, np.array(amounts, np.float32), 0))
