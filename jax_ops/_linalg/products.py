"""The matrix arithmetic of the derivative rules."""

import jax
import jax.numpy as jnp
from jax import Array, lax

# Up to this size a product is a sum that XLA fuses with its neighbours. A library's batched
# product spends a whole tile of threads on each matrix.
_LARGEST_FUSED = 8


def matmul(x: Array, y: Array) -> Array:
    sizes = (*x.shape[-2:], y.shape[-1])
    if any(jax.export.is_symbolic_dim(size) or size > _LARGEST_FUSED for size in sizes):
        return jnp.matmul(x, y, precision="highest")
    return jnp.sum(x[..., :, None, :] * y.mT[..., None, :, :], axis=-1)


def diagonal_mask(matrices: Array) -> Array:
    """True on the diagonal, with the rank of `matrices`."""
    return lax.expand_dims(jnp.eye(matrices.shape[-1], dtype=bool), range(matrices.ndim - 2))


def divide_by_gaps(x: Array, gaps: Array) -> Array:
    """x / gaps with 0 / 0 = 0, as a linear map whose transpose does the same.

    So a pair of equal values spoils a derivative only if their vectors take part in it.
    """
    return lax.custom_linear_solve(
        lambda y: gaps * y,
        x,
        solve=lambda _, y: y / jnp.where((y == 0) & (gaps == 0), 1, gaps),
        symmetric=True,
    )
