"""How far a result is from its peer's, which shows that both did the same work."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


@jax.jit
def _differences(actual: list[Array], expected: list[Array]) -> Array:
    pairs = zip(actual, expected, strict=True)
    return jnp.stack([abs(x.astype(jnp.float32) - y).max() / abs(y).max() for x, y in pairs])


def difference(actual: Any, expected: Any) -> float:
    """The largest difference in any array, over that array's largest expected entry."""
    return float(_differences(jax.tree.leaves(actual), jax.tree.leaves(expected)).max())
