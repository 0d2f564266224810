"""The polar decomposition, whose derivative needs none of the singular vectors'."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ops._linalg._svd.primitive import singular_triplets
from jax_ops._linalg.products import matmul
from jax_ops._linalg.reference import Triangle, adjoint, hermitian
from jax_ops._primitive import Arrays, Implementation


@jax.jit(static_argnums=(1, 2))
def factors(a: Array, side: str, implementation: Implementation) -> tuple[Array, Array]:
    s, u, v = singular_triplets(
        lax.stop_gradient(a), vectors=True, full=False, implementation=implementation
    )
    is_tall = a.shape[-2] >= a.shape[-1]
    unitary = _unitary(a, s, u, v) if is_tall else adjoint(_unitary(adjoint(a), s, v, u))
    positive = matmul(adjoint(unitary), a) if side == "right" else matmul(a, adjoint(unitary))
    return unitary, hermitian(positive, Triangle.BOTH)


@jax.custom_jvp
def _unitary(a: Array, s: Array, u: Array, v: Array) -> Array:
    """Of a matrix that is not wide, given its thin SVD."""
    return matmul(u, adjoint(v))


@_unitary.defjvp
def _unitary_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    """With A = W P, the skew X = W^H dW solves P X + X P = W^H dA - dA^H W.

    Higher derivatives come from these equations, so the SVD only has to solve them.
    """
    (a, s, _, v), a_dot = primals, tangents[0]
    w = _unitary(*primals)
    p, inside = matmul(adjoint(w), a), matmul(adjoint(w), a_dot)

    def solve_sylvester(basis: Array, x: Array) -> Array:
        sums = (s[..., :, None] + s[..., None, :]).astype(v.dtype)
        turned = matmul(matmul(adjoint(basis), x), basis)
        # A cotangent has a Hermitian part, whose rounding the least singular value would magnify.
        return matmul(matmul(basis, (turned - adjoint(turned)) / (2 * sums)), adjoint(basis))

    def divide(basis: Array, x: Array) -> Array:
        return matmul(matmul(x, basis) / s[..., None, :].astype(v.dtype), adjoint(basis))

    spin = lax.custom_linear_solve(
        lambda x: matmul(p, x) + matmul(x, p),
        inside - adjoint(inside),
        solve=lambda _, x: solve_sylvester(v, x),
        transpose_solve=lambda _, x: solve_sylvester(jnp.conj(v), x),
    )
    w_dot = matmul(w, spin)
    if a.shape[-2] != a.shape[-1]:
        w_dot += lax.custom_linear_solve(
            lambda x: matmul(x, p),
            a_dot - matmul(w, inside),
            solve=lambda _, x: divide(v, x),
            transpose_solve=lambda _, x: divide(jnp.conj(v), x),
        )
    return w, w_dot
