"""eigh and its kin as users call them: argument checks, dtypes and documentation."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ops._arguments import require_type
from jax_ops._linalg import generalized, spectral
from jax_ops._linalg.arguments import as_matrices, as_subset, result_type, widen
from jax_ops._linalg.phases import fix_phases
from jax_ops._linalg.primitive import decompose
from jax_ops._linalg.reference import Subset, Triangle
from jax_ops._primitive import Arrays, Implementation

if TYPE_CHECKING:
    from jax._src.numpy.linalg import EighResult


def eigh(
    a: ArrayLike,
    UPLO: str | None = None,
    symmetrize_input: bool = True,
    *,
    b: ArrayLike | None = None,
    subset_by_index: Sequence[int] | None = None,
    implementation: Implementation = None,
) -> "EighResult":
    """Eigenvalues and eigenvectors of Hermitian matrices: a drop-in for `jnp.linalg.eigh`.

    Args:
        a: Matrices of shape `[..., n, n]`.
        UPLO: The triangle to read if `symmetrize_input` is false: "L" (also None) or "U".
        symmetrize_input: Whether to decompose `(a + a^H) / 2`.
        b: Positive definite matrices, read as `a` is, whose leading axes broadcast with those of
            `a`. The problem is then `a v = w b v`, with `V^H b V = I`.
        subset_by_index: `(start, stop)` asks for only the k eigenpairs `start` to `stop - 1`.
        implementation: "cuda" insists on a CUDA kernel and "xla" on `jax.lax.linalg.eigh`.
            None takes a kernel wherever one fits.

    Returns:
        Ascending eigenvalues `[..., k]` and eigenvectors in the columns of `[..., n, k]`. An
        eigenvector's largest component is real and positive. A matrix that is not finite, or a `b`
        that is not positive definite, gives NaN.
    """
    triangle = _triangle("eigh", UPLO, symmetrize_input)
    matrices = _as_problem("eigh", a, b)
    dtype, subset = matrices[0].dtype, as_subset("eigh", subset_by_index, matrices[0].shape[-1])
    values, vectors = _solve(matrices, triangle, True, subset, implementation)
    if vectors.dtype != dtype:
        # Rounding can make an earlier component tie with the largest. Without the barrier XLA may
        # skip the rounding when it compares them.
        values = values.astype(dtype)
        vectors = fix_phases(lax.optimization_barrier(vectors.astype(dtype)))
    return result_type(jnp.linalg.eigh)(values, vectors)


def eigvalsh(
    a: ArrayLike,
    UPLO: str | None = "L",
    *,
    symmetrize_input: bool = True,
    b: ArrayLike | None = None,
    subset_by_index: Sequence[int] | None = None,
    implementation: Implementation = None,
) -> Array:
    """Ascending eigenvalues `[..., k]`: a drop-in for `jnp.linalg.eigvalsh`.

    The arguments are those of `eigh`. The kernels do no eigenvector work.
    """
    triangle = _triangle("eigvalsh", UPLO, symmetrize_input)
    matrices = _as_problem("eigvalsh", a, b)
    subset = as_subset("eigvalsh", subset_by_index, matrices[0].shape[-1])
    (values,) = _solve(matrices, triangle, False, subset, implementation)
    return values.astype(jnp.finfo(matrices[0].dtype).dtype)


def matrix_function(
    a: ArrayLike,
    f: Callable[..., ArrayLike],
    *args: ArrayLike,
    psd: bool = False,
    rtol: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """`V f(w, *args) V^H`, where `w, V = eigh(a)`.

    Unlike that formula written out, it has the right first and second derivatives where eigenvalues
    repeat.

    Args:
        a: Matrices of shape `[..., n, n]`. They are symmetrised first.
        f: Maps one eigenvalue, and one element of each of `args`, to a scalar. It must support
            `jax.jvp`.
        *args: Differentiable arrays that broadcast against the leading axes of `a`.
        psd: Whether `a` is positive semidefinite but for rounding. Negative eigenvalues then count
            as zero, and derivatives there are one-sided, or at fixed rank if f'(0) is infinite.
        rtol: Eigenvalues whose magnitude is at most this times the largest contribute nothing. It
            broadcasts like `args`.
        implementation: As for `eigh`.

    Returns:
        Matrices `[..., n, n]` of the dtype of `a`, or a complex one if `f` is complex.
    """
    matrices = as_matrices("matrix_function: a", a)
    if not callable(f):
        raise TypeError(f"matrix_function: f is {type(f).__name__}, expected a function")
    require_type("matrix_function: psd", psd, bool)
    arrays = [jnp.asarray(arg) for arg in args]
    _require_broadcast("args have shapes", arrays, matrices.shape[:-2])
    tolerance = None if rtol is None else _as_tolerance(rtol)
    if tolerance is not None:
        _require_broadcast("rtol and args have shapes", [tolerance, *arrays], matrices.shape[:-2])
    result = spectral.apply(widen(matrices), f, arrays, tolerance, psd, implementation)
    return result if jnp.iscomplexobj(result) else result.astype(matrices.dtype)


def _require_broadcast(what: str, arrays: Arrays, leading: tuple[int, ...]) -> None:
    try:
        jnp.broadcast_shapes(leading, *(x.shape for x in arrays))
    except ValueError:
        raise ValueError(
            f"matrix_function: {what} {[x.shape for x in arrays]}, expected shapes "
            f"that broadcast with the leading axes of a, {leading}"
        ) from None


def _as_tolerance(rtol: Any) -> Array:
    if not isinstance(rtol, jax.core.Tracer):
        given = np.asarray(rtol)
        if given.dtype.kind not in "fiuV" or not (given >= 0).all():
            raise ValueError(f"matrix_function: rtol is {rtol!r}, expected numbers of at least 0")
    return lax.stop_gradient(jnp.asarray(rtol))


def _solve(
    matrices: Arrays,
    triangle: Triangle,
    vectors: bool,
    subset: Subset,
    implementation: Implementation,
) -> Arrays:
    solve = decompose if len(matrices) == 1 else generalized.decompose_pair
    return solve(
        *map(widen, matrices),
        triangle=triangle,
        vectors=vectors,
        subset=subset,
        implementation=implementation,
    )


def _as_problem(name: str, a: ArrayLike, b: ArrayLike | None) -> Arrays:
    """`a`, and `b` if there is one, in a common dtype."""
    a = as_matrices(f"{name}: a", a)
    if b is None:
        return [a]
    b = as_matrices(f"{name}: b", b)
    leading = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
    if b.shape[-1] != a.shape[-1] or any(x != y and 1 not in (x, y) for x, y in leading):
        raise ValueError(
            f"{name}: b has shape {b.shape}, expected matrices of the size of a, {a.shape}, "
            "with leading axes that broadcast"
        )
    return [x.astype(jnp.result_type(a, b)) for x in (a, b)]


def _triangle(name: str, UPLO: str | None, symmetrize_input: bool) -> Triangle:
    if getattr(UPLO, "ndim", 0) or isinstance(UPLO, list):
        raise TypeError(
            f"{name}: the second argument is UPLO, not a matrix; "
            f"for a generalized problem write {name}(a, b=...)"
        )
    if UPLO not in (None, "L", "U"):
        raise ValueError(f"{name}: UPLO is {UPLO!r}, expected None, 'L' or 'U'")
    if symmetrize_input:
        return Triangle.BOTH
    return Triangle.UPPER if UPLO == "U" else Triangle.LOWER
