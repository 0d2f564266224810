"""Rotary positions (Su et al., 2021)."""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Turns entries i and i + n of each head by the row's position times the ith of n frequencies.

    Any entries from 2 n on stay as they are.
    """

    # A tuple, since it is part of a model's static, hashed structure.
    frequencies: tuple[float, ...]

    @classmethod
    def geometric(cls, dim: int, base: float) -> Self:
        return cls(tuple(base ** (-i / dim) for i in range(0, dim, 2)))

    def slowed(self, factor: float) -> Self:
        """Position interpolation (Chen et al., 2023)."""
        return type(self)(tuple(frequency / factor for frequency in self.frequencies))

    def slowed_by_band(self, factor: float, context: float, low: float, high: float) -> Self:
        """Llama 3's rule, by the turns that a pair makes over `context` positions.

        A pair of fewer than `low` is slowed by `factor`, one of more than `high` is left as it is,
        and those between are blended.
        """
        frequencies = np.array(self.frequencies)
        share = np.interp(frequencies * context / math.tau, (low, high), (1 / factor, 1))
        return type(self)(tuple((frequencies * share).tolist()))

    def __call__(self, x: Array, first: Array) -> Array:
        """`x` is `[batch, rows, heads, dim]`. Its first row is at `first`, `[]` or `[batch]`."""
        positions = (first.reshape(-1, 1) + jnp.arange(x.shape[1])[None]).astype(jnp.float32)
        angles = positions[:, :, None, None] * np.array(self.frequencies, np.float32, ndmin=4)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        pairs = len(self.frequencies)
        a, b, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], -1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos, rest], -1).astype(x.dtype)
