"""svd and polar as users call them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ops._arguments import require_choice
from jax_ops._linalg._svd import nearest_unitary
from jax_ops._linalg._svd.primitive import singular_triplets
from jax_ops._linalg.arguments import as_matrices, as_subset, result_type, widen
from jax_ops._linalg.phases import fix_pair_phases
from jax_ops._linalg.primitive import decompose
from jax_ops._linalg.reference import Triangle, adjoint, select
from jax_ops._primitive import Arrays, Implementation


def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    subset_by_index: Sequence[int] | None = None,
    *,
    implementation: Implementation = None,
) -> Any:
    """`a = U diag(S) Vh`: a drop-in for `jnp.linalg.svd`.

    Args:
        a: Matrices of shape `[..., m, n]`. Let k = min(m, n).
        full_matrices: Whether U and Vh are square, rather than `[..., m, k]` and `[..., k, n]`.
        compute_uv: If false, only S is returned, and no vector work is done.
        hermitian: Whether to symmetrise `a`, which must be square, and use the quicker `eigh`.
        subset_by_index: `(start, stop)` keeps only the triplets `start` to `stop - 1`. With
            vectors, it needs `full_matrices=False`.
        implementation: "cuda" insists on the CUDA kernels and "xla" on JAX's solver. None takes
            the kernels wherever they fit.

    Returns:
        `(U, S, Vh)`, or S `[..., k]`, which descends. A right singular vector's largest component
        is real and positive. A matrix that is not finite gives NaN.
    """
    a = as_matrices("svd: a", a, square=bool(hermitian))
    full, vectors = bool(full_matrices and compute_uv), bool(compute_uv)
    subset = as_subset("svd", subset_by_index, jax.core.min_dim(*a.shape[-2:]))
    if subset is not None and full:
        raise ValueError("svd: subset_by_index needs full_matrices=False")
    if hermitian:
        found = _through_eigh(widen(a), vectors=vectors, implementation=implementation)
    else:
        found = singular_triplets(
            widen(a), vectors=vectors, full=full, implementation=implementation
        )
    s, *pair = (select(x, subset) for x in found)
    s = s.astype(jnp.finfo(a.dtype).dtype)
    if not vectors:
        return s
    u, v = pair
    if v.dtype != a.dtype:
        # As in eigh, rounding can make an earlier component tie with the largest.
        u, v = fix_pair_phases(u.astype(a.dtype), lax.optimization_barrier(v.astype(a.dtype)))
    return result_type(jnp.linalg.svd)(u, s, adjoint(v))


def polar(
    a: ArrayLike, side: str = "right", *, implementation: Implementation = None
) -> tuple[Array, Array]:
    """`a = U P`, or `a = P U`: a drop-in for `jax.scipy.linalg.polar`.

    It is differentiable, to any order, at every matrix of full rank.

    Args:
        a: Matrices of shape `[..., m, n]`.
        side: Where P stands, "right" or "left".
        implementation: As for `svd`.

    Returns:
        U `[..., m, n]`, with orthonormal columns or rows, and the positive semidefinite P,
        `[..., n, n]` on the right and `[..., m, m]` on the left.
    """
    require_choice("polar: side", side, ("right", "left"))
    a = as_matrices("polar: a", a, square=False)
    unitary, positive = nearest_unitary.factors(widen(a), side, implementation)
    return unitary.astype(a.dtype), positive.astype(a.dtype)


@jax.jit(static_argnames=("vectors", "implementation"))
def _through_eigh(a: Array, *, vectors: bool, implementation: Implementation) -> Arrays:
    w, *rest = decompose(a, triangle=Triangle.BOTH, vectors=vectors, implementation=implementation)
    order = jnp.argsort(-abs(w), axis=-1, stable=True)
    w = jnp.take_along_axis(w, order, -1)
    if not vectors:
        return [abs(w)]
    v = jnp.take_along_axis(rest[0], order[..., None, :], -1)
    return [abs(w), jnp.where(w[..., None, :] < 0, -v, v), v]
