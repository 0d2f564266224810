"""The public functions: argument checks, dtypes and documentation."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ops._arguments import as_array
from jax_ops._eigh import spectral
from jax_ops._eigh.primitive import decompose
from jax_ops._eigh.reference import Triangle, fix_signs
from jax_ops._primitive import Implementation


class EighResult(NamedTuple):
    """Ascending eigenvalues `[..., n]`, and their eigenvectors in the columns of `[..., n, n]`."""

    eigenvalues: Array
    eigenvectors: Array


def eigh(
    a: ArrayLike,
    UPLO: str | None = None,
    symmetrize_input: bool = True,
    *,
    implementation: Implementation = None,
) -> EighResult:
    """Eigenvalues and eigenvectors of Hermitian matrices: a drop-in for `jnp.linalg.eigh`.

    Args:
        a: Matrices of shape `[..., n, n]`.
        UPLO: The triangle to read if `symmetrize_input` is false: "L" (also None) or "U".
        symmetrize_input: Whether to decompose `(a + a^H) / 2`.
        implementation: "cuda" insists on a CUDA kernel and "xla" on `jax.lax.linalg.eigh`.
            None takes a kernel wherever one fits.

    Returns:
        Ascending eigenvalues `[..., n]` and eigenvectors in the columns of `[..., n, n]`. A real
        eigenvector's largest component is positive. A matrix that is not finite gives NaN.
    """
    matrices = _as_matrices("eigh", a)
    triangle = _triangle("eigh", UPLO, symmetrize_input)
    values, vectors = decompose(
        _widen(matrices), triangle=triangle, vectors=True, implementation=implementation
    )
    if vectors.dtype != matrices.dtype:
        # Rounding can make an earlier component tie with the largest. Without the barrier XLA may
        # skip the rounding when it compares them.
        rounded = lax.optimization_barrier(vectors.astype(matrices.dtype))
        return EighResult(values.astype(matrices.dtype), fix_signs(rounded))
    return EighResult(values, vectors)


def eigvalsh(
    a: ArrayLike,
    UPLO: str | None = "L",
    *,
    symmetrize_input: bool = True,
    implementation: Implementation = None,
) -> Array:
    """Ascending eigenvalues `[..., n]`: a drop-in for `jnp.linalg.eigvalsh`.

    The arguments are those of `eigh`. The kernels do no eigenvector work.
    """
    matrices = _as_matrices("eigvalsh", a)
    triangle = _triangle("eigvalsh", UPLO, symmetrize_input)
    (values,) = decompose(
        _widen(matrices), triangle=triangle, vectors=False, implementation=implementation
    )
    return values.astype(jnp.finfo(matrices.dtype).dtype)


def matrix_function(
    a: ArrayLike,
    f: Callable[..., ArrayLike],
    *args: ArrayLike,
    implementation: Implementation = None,
) -> Array:
    """`V f(w, *args) V^H`, where `w, V = eigh(a)`.

    Unlike that formula written out, it has the right first derivative where eigenvalues repeat.
    Second derivatives in `a` are NaN there.

    Args:
        a: Matrices of shape `[..., n, n]`. They are symmetrised first.
        f: Maps one eigenvalue, and one element of each of `args`, to a scalar. It must support
            `jax.jvp`.
        *args: Differentiable arrays that broadcast against the leading axes of `a`.
        implementation: As for `eigh`.

    Returns:
        Matrices `[..., n, n]` of the dtype of `a`, or a complex one if `f` is complex.
    """
    matrices = _as_matrices("matrix_function", a)
    if not callable(f):
        raise TypeError(f"matrix_function: f is {type(f).__name__}, expected a function")
    arrays = [jnp.asarray(arg) for arg in args]
    try:
        jnp.broadcast_shapes(matrices.shape[:-2], *(x.shape for x in arrays))
    except ValueError:
        raise ValueError(
            f"matrix_function: args have shapes {[x.shape for x in arrays]}, expected shapes "
            f"that broadcast with the leading axes of a, {matrices.shape[:-2]}"
        ) from None
    result = spectral.apply(_widen(matrices), f, arrays, implementation)
    return result if jnp.iscomplexobj(result) else result.astype(matrices.dtype)


def _as_matrices(name: str, a: ArrayLike) -> Array:
    a = as_array(f"{name}: a", a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"{name}: a has shape {a.shape}, expected [..., n, n]")
    if jnp.issubdtype(a.dtype, jnp.inexact):
        return a
    return a.astype(jnp.float64 if a.dtype.itemsize == 8 else jnp.float32)


def _widen(a: Array) -> Array:
    return a.astype(jnp.float32) if a.dtype.itemsize < 4 else a


def _triangle(name: str, UPLO: str | None, symmetrize_input: bool) -> Triangle:
    if UPLO not in (None, "L", "U"):
        raise ValueError(f"{name}: UPLO is {UPLO!r}, expected None, 'L' or 'U'")
    if symmetrize_input:
        return Triangle.BOTH
    return Triangle.UPPER if UPLO == "U" else Triangle.LOWER
