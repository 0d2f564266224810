"""The eigh primitive and its derivative."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops._linalg import reference
from jax_ops._linalg.kernels import KERNELS
from jax_ops._linalg.phases import keep_peaks_real
from jax_ops._linalg.products import diagonal_mask, divide_by_gaps, matmul
from jax_ops._linalg.reference import Subset, Triangle, adjoint, hermitian, select
from jax_ops._primitive import Arrays, Implementation, Operator


def _results(
    a: jax.ShapeDtypeStruct, *, triangle: Triangle, vectors: bool, subset: Subset = None
) -> list[jax.ShapeDtypeStruct]:
    n = a.shape[-1]
    count = n if subset is None else subset[1] - subset[0]
    values = jax.ShapeDtypeStruct((count,), jnp.finfo(a.dtype).dtype)
    return [values, jax.ShapeDtypeStruct((n, count), a.dtype)] if vectors else [values]


def _jvp(
    primals: Arrays,
    tangents: Arrays,
    *,
    triangle: Triangle,
    vectors: bool,
    implementation: Implementation,
    subset: Subset = None,
) -> tuple[Arrays, Arrays]:
    solve = functools.partial(
        decompose, *primals, triangle=triangle, vectors=True, implementation=implementation
    )
    a_dot = hermitian(tangents[0], triangle)
    if not vectors:
        w, v = solve(subset=subset)
        return [w], [_rayleigh_quotients(v, matmul(a_dot, v))]
    # An eigenvector's derivative involves all the others, even those outside the subset.
    w, v = solve()
    return [select(w, subset), select(v, subset)], _tangents(w, v, a_dot, subset)


@jax.custom_jvp
def with_derivatives(a: Array, w: Array, v: Array) -> Arrays:
    """`w` and `v`, the eigenpairs of the symmetrised `a`, which now move with it."""
    return [w, v]


@with_derivatives.defjvp
def _with_derivatives_jvp(primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    w, v = with_derivatives(*primals)
    return [w, v], _tangents(w, v, hermitian(tangents[0], Triangle.BOTH), None)


def _rayleigh_quotients(v: Array, moved: Array) -> Array:
    return jnp.sum(jnp.conj(v) * moved, axis=-2).real


def _tangents(all_w: Array, all_v: Array, a_dot: Array, subset: Subset) -> Arrays:
    """With M = V^H dA V: dw = diag(M), and dV = V C, where C_ij = M_ij / (w_j - w_i) for i != j."""
    w, v = select(all_w, subset), select(all_v, subset)
    moved = matmul(a_dot, v)
    diagonal = select(diagonal_mask(all_v), subset)
    gaps = jnp.where(diagonal, 1, w[..., None, :] - all_w[..., :, None]).astype(v.dtype)
    coupling = divide_by_gaps(jnp.where(diagonal, 0, matmul(adjoint(all_v), moved)), gaps)
    return [_rayleigh_quotients(v, moved), *keep_peaks_real([v], [matmul(all_v, coupling)])]


decompose: Operator = Operator(
    "eigh",
    core_ranks=[2],
    results=_results,
    reference=reference.decompose,
    kernels=KERNELS,
    jvp=_jvp,
)
