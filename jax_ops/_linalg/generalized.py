"""A v = w B v, reduced to an ordinary problem by B's Cholesky factor."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ops._linalg.phases import fix_phases
from jax_ops._linalg.primitive import decompose
from jax_ops._linalg.reference import Subset, Triangle, hermitian
from jax_ops._primitive import Arrays, Implementation


@jax.jit(static_argnames=("triangle", "vectors", "subset", "implementation"))
def decompose_pair(
    a: Array,
    b: Array,
    *,
    triangle: Triangle,
    vectors: bool,
    subset: Subset,
    implementation: Implementation,
) -> Arrays:
    """With B = L L^H, the eigenvectors are L^-H times those of L^-1 A L^-H."""
    b = hermitian(b, triangle)
    # The factor is NaN unless B is positive definite, but an infinite diagonal would pass for that.
    finite = jnp.isfinite(b).all(axis=(-2, -1), keepdims=True)
    factor = jnp.where(finite, lax.linalg.cholesky(b, symmetrize_input=False), jnp.nan)
    factor, a = jnp.broadcast_arrays(factor, hermitian(a, triangle))
    solve = functools.partial(lax.linalg.triangular_solve, factor, lower=True)
    solve_adjoint = functools.partial(solve, transpose_a=True, conjugate_a=True)
    values, *reduced_vectors = decompose(
        solve_adjoint(solve(a, left_side=True), left_side=False),
        triangle=Triangle.BOTH,
        vectors=vectors,
        subset=subset,
        implementation=implementation,
    )
    return [values, *(fix_phases(solve_adjoint(y, left_side=True)) for y in reduced_vectors)]
