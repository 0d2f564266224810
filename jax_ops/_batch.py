"""The batch axes, which lead every operand and have size 1 where it is shared."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp


def batch_shape(operands: Sequence[Any], rank: int) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(x.shape[:rank] for x in operands))


def with_batch(batch: tuple[int, ...], x: Any) -> jax.ShapeDtypeStruct:
    """The type of `x` if no example shared it."""
    return jax.ShapeDtypeStruct((*batch, *x.shape[len(batch) :]), x.dtype)
