"""The SVD primitive, its reference and its derivative. Its results are S, U and V."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_ops._linalg._svd.kernels import KERNELS, results
from jax_ops._linalg.phases import fix_pair_phases, keep_peaks_real
from jax_ops._linalg.products import diagonal_mask, divide_by_gaps, matmul
from jax_ops._linalg.reference import adjoint, power_of_two_near
from jax_ops._primitive import Arrays, Implementation, Operator


def _reference(a: Array, *, vectors: bool, full: bool) -> Arrays:
    if a.size == 0:
        values, *pair = results(a, vectors=vectors, full=full)
        identities = (jnp.eye(x.shape[0], x.shape[1], dtype=a.dtype) for x in pair)
        return [jnp.zeros(0, values.dtype), *identities]
    finite = jnp.isfinite(a).all()
    a = jnp.where(finite, a, 0)
    # Not every backend's solver guards its own sums of squares against overflow.
    scale = power_of_two_near(jnp.max(abs(a)))
    found: Any = lax.linalg.svd(
        a * (1 / scale).astype(a.dtype), full_matrices=full, compute_uv=vectors
    )
    if vectors:
        u, s, vh = found
        triplets = [s * scale, *fix_pair_phases(u, adjoint(vh))]
    else:
        triplets = [found * scale]
    return [jnp.where(finite, x, jnp.nan) for x in triplets]


def _jvp(
    primals: Arrays, tangents: Arrays, *, vectors: bool, full: bool, implementation: Implementation
) -> tuple[Arrays, Arrays]:
    """U^H dU and V^H dV share the Hermitian part of U^H dA V, and differ by its skew part."""
    (a,), (a_dot,) = primals, tangents
    m, n = a.shape[-2:]
    if full and m != n:
        raise NotImplementedError(
            "svd: the extra vectors of a matrix that is not square have no derivative; "
            "pass full_matrices=False"
        )
    s, u, v = singular_triplets(a, vectors=True, full=False, implementation=implementation)
    moved = matmul(a_dot, v)
    s_dot = jnp.sum(jnp.conj(u) * moved, axis=-2).real
    if not vectors:
        return [s], [s_dot]

    inside = matmul(adjoint(u), moved)
    diagonal, row = diagonal_mask(inside), s[..., None, :].astype(a.dtype)
    gaps = jnp.where(diagonal, 1, row - row.mT)
    shared = divide_by_gaps(jnp.where(diagonal, 0, inside + adjoint(inside)) / 2, gaps)
    # At a zero singular value the phase of U's column is free, and stays as it is.
    turns = jnp.where(row == 0, 0, 1j * inside.imag.astype(a.dtype)) if jnp.iscomplexobj(a) else 0
    skew = jnp.where(diagonal, turns, (inside - adjoint(inside)) / 2)
    opposed = divide_by_gaps(skew, row + row.mT)
    u_dot, v_dot = matmul(u, shared + opposed), matmul(v, shared - opposed)
    if m > n:
        u_dot += divide_by_gaps(moved - matmul(u, inside), row)
    elif n > m:
        v_dot += divide_by_gaps(matmul(adjoint(a_dot), u) - matmul(v, adjoint(inside)), row)
    v_dot, u_dot = keep_peaks_real([v, u], [v_dot, u_dot])
    return [s, u, v], [s_dot, u_dot, v_dot]


singular_triplets: Operator = Operator(
    "svd", core_ranks=[2], results=results, reference=_reference, kernels=KERNELS, jvp=_jvp
)
