"""eigh in plain JAX, for the sizes, dtypes and platforms that no kernel covers."""

import enum

import jax.numpy as jnp
from jax import Array, lax

from jax_ops._linalg.phases import fix_phases

# A half-open range of eigenpairs, in ascending order. None is all of them.
type Subset = tuple[int, int] | None


class Triangle(enum.IntEnum):
    """Which part of the input defines the matrix. The values are those of the C++ enum."""

    BOTH = 0
    LOWER = 1
    UPPER = 2


def adjoint(x: Array) -> Array:
    return jnp.conj(x.mT)


def hermitian(a: Array, triangle: Triangle) -> Array:
    """The Hermitian matrices that `a` stands for. Linear, so it also serves tangents."""
    if triangle == Triangle.BOTH:
        # Halving first cannot overflow.
        return a / 2 + adjoint(a) / 2
    strict = jnp.tril(a, -1) if triangle == Triangle.LOWER else jnp.triu(a, 1)
    return strict + adjoint(strict) + jnp.triu(jnp.tril(a.real)).astype(a.dtype)


def select(x: Array, subset: Subset) -> Array:
    """The subset of eigenvalues, or of eigenvectors."""
    return x if subset is None else x[..., slice(*subset)]


def power_of_two_near(x: Array) -> Array:
    """It and its reciprocal are normal numbers, so scaling by either is exact."""
    info = jnp.finfo(x.dtype)
    rounded = lax.reduce_precision(x, exponent_bits=info.nexp, mantissa_bits=0)
    return jnp.clip(rounded, info.tiny, 1 / info.tiny)


def decompose(
    a: Array, *, triangle: Triangle, vectors: bool, subset: Subset = None
) -> tuple[Array, ...]:
    """The eigenvalues of one matrix and, if asked for, its eigenvectors."""
    a = hermitian(a, triangle)
    finite = jnp.isfinite(a).all()
    a = jnp.where(finite, a, 0)
    # Not every backend's solver guards its own sums of squares against overflow.
    scale = power_of_two_near(jnp.max(abs(a), initial=0))
    v, w = lax.linalg.eigh(a * (1 / scale).astype(a.dtype), symmetrize_input=False)
    w, v = select(w, subset) * scale, fix_phases(select(v, subset))
    results = (w, v) if vectors else (w,)
    return tuple(jnp.where(finite, x, jnp.nan) for x in results)
