"""The QR primitive, its reference and its derivative."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ops._linalg._qr.kernels import KERNELS, q_columns
from jax_ops._linalg.products import diagonal_mask, matmul
from jax_ops._linalg.reference import adjoint
from jax_ops._primitive import Arrays, Implementation, Operator


def _results(a: jax.ShapeDtypeStruct, *, mode: str) -> list[jax.ShapeDtypeStruct]:
    m, n = a.shape
    k = q_columns(m, n, "reduced" if mode == "r" else mode)
    shapes = {"r": [(k, n)], "raw": [(n, m), (k,)]}.get(mode, [(m, k), (k, n)])
    return [jax.ShapeDtypeStruct(shape, a.dtype) for shape in shapes]


def _reference(a: Array, *, mode: str) -> Arrays:
    finite = jnp.isfinite(a).all()
    return [jnp.where(finite, x, jnp.nan) for x in _by_reflections(jnp.where(finite, a, 0), mode)]


def _by_reflections(a: Array, mode: str) -> Arrays:
    """`jnp.linalg.qr`, whose other modes cannot be lowered on explicit mesh axes in JAX 0.11."""
    packed, scales = jnp.linalg.qr(a, "raw")
    if mode == "raw":
        return [packed, scales]
    m, n = a.shape
    k = q_columns(m, n, "reduced" if mode == "r" else mode)
    r = jnp.triu(packed.T[:k])
    if mode == "r":
        return [r]
    if a.size == 0:
        return [jnp.eye(m, k, dtype=a.dtype), r]
    reflectors = jnp.pad(packed.T[:, :k], [(0, 0), (0, k - jax.core.min_dim(k, n))])
    return [lax.linalg.householder_product(reflectors, scales), r]


def _jvp(
    primals: Arrays, tangents: Arrays, *, mode: str, implementation: Implementation
) -> tuple[Arrays, Arrays]:
    if mode == "raw":
        raise NotImplementedError("qr: mode 'raw' has no derivative")
    (a,), (a_dot,) = primals, tangents
    m, n = a.shape[-2:]
    q, r = factor(a, mode="reduced" if mode == "r" else mode, implementation=implementation)
    k = min(m, n)
    q_dot, r_dot = _thin_tangents(q[..., :k], r[..., :k, :], a_dot)
    if mode == "r":
        return [r], [r_dot]
    if mode == "complete" and m > n:
        _, rest_dot = jax.jvp(_complement, (q[..., :k],), (q_dot,))
        q_dot = jnp.concatenate([q_dot, rest_dot], -1)
        r_dot = jnp.concatenate([r_dot, jnp.zeros_like(r[..., k:, :])], -2)
    return [q, r], [q_dot, r_dot]


def _thin_tangents(q: Array, r: Array, a_dot: Array) -> Arrays:
    """Q^H dA R^-1 is Q^H dQ, which is skew, plus dR R^-1, which is upper with a real diagonal."""
    k = q.shape[-1]
    solve = functools.partial(lax.linalg.triangular_solve, left_side=False, lower=False)
    moved = solve(r[..., :k], a_dot[..., :k])
    inside = matmul(adjoint(q), moved)
    lower = jnp.tril(inside, -1)
    upper = jnp.triu(inside, 1) + adjoint(lower)
    upper += jnp.where(diagonal_mask(inside), inside.real, 0).astype(q.dtype)
    r_dot = jnp.triu(matmul(upper, r[..., :k]))
    if r.shape[-1] > k:
        rest_dot = matmul(adjoint(q), a_dot[..., k:]) - matmul(inside - upper, r[..., k:])
        r_dot = jnp.concatenate([r_dot, rest_dot], -1)
    return [moved - matmul(q, upper), r_dot]


def _complement(q: Array) -> Array:
    """The other columns of the product of reflections that begins with `q`, less the identity's.

    That product is unitary and differs from the identity by a matrix of rank n, which fixes it.
    """
    m, n = q.shape[-2:]
    change = q - lax.expand_dims(jnp.eye(m, n, dtype=q.dtype), range(q.ndim - 2))
    return matmul(change, jnp.linalg.solve(adjoint(change[..., :n, :]), adjoint(q[..., n:, :])))


factor: Operator = Operator(
    "qr", core_ranks=[2], results=_results, reference=_reference, kernels=KERNELS, jvp=_jvp
)
