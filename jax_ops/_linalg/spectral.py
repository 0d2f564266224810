"""Functions of a matrix, differentiated through divided differences (Daleckii and Krein)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ops._linalg.primitive import decompose, diagonal_mask, matmul
from jax_ops._linalg.reference import Triangle, adjoint, hermitian
from jax_ops._primitive import Arrays, Implementation

# How far apart a solver's rounding may leave equal eigenvalues, in units of eps times the largest.
_ROUNDING_GAP = 64


def apply(
    a: Array, f: Callable[..., ArrayLike], args: Arrays, implementation: Implementation
) -> Array:
    """`V f(w, *args) V^H`. `f` runs outside the custom rule, so it may close over tracers."""
    w, v = decompose(a, triangle=Triangle.BOTH, vectors=True, implementation=implementation)

    def scalar(eigenvalue: Array, *scalars: Array) -> Array:
        value = jnp.asarray(f(eigenvalue, *scalars))
        if value.ndim:
            raise ValueError(f"matrix_function: f returned shape {value.shape}, expected a scalar")
        return value.astype(jnp.result_type(w, 1j) if jnp.iscomplexobj(value) else w.dtype)

    def spectrum(eigenvalues: Array) -> Array:
        # Broadcasting also gives them one sharding, which `vectorize` insists on.
        operands = jnp.broadcast_arrays(eigenvalues, *(x[..., None] for x in args))
        return jnp.vectorize(scalar)(*operands)

    values, slopes = jax.jvp(spectrum, (w,), (jnp.ones_like(w),))
    # `args` may have more leading axes than `a`.
    a, w, v = (jnp.expand_dims(x, range(values.ndim - w.ndim)) for x in (a, w, v))
    return _assemble(a, v, values, _divided_differences(w, values, slopes))


@jax.custom_jvp
def _assemble(a: Array, v: Array, values: Array, differences: Array) -> Array:
    return matmul(v * values[..., None, :], adjoint(v))


@_assemble.defjvp
def _assemble_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    """V (L * V^H dA V) V^H, which needs no dV. The diagonal comes with the tangent of `values`."""
    _, v, _, differences = primals
    a_dot, _, values_dot, _ = tangents
    rotated = matmul(matmul(adjoint(v), hermitian(a_dot, Triangle.BOTH)), v)
    diagonal = diagonal_mask(v)
    inner = jnp.where(diagonal, values_dot[..., None, :], differences * rotated)
    return _assemble(*primals), matmul(matmul(v, inner), adjoint(v))


def _divided_differences(w: Array, values: Array, slopes: Array) -> Array:
    """L_ij = (f_i - f_j) / (w_i - w_j), or the mean of f' where that quotient is mostly noise."""
    eps = float(jnp.finfo(w.dtype).eps)
    (w_i, w_j), (f_i, f_j), (slope_i, slope_j) = (
        (x[..., :, None], x[..., None, :]) for x in (w, values, slopes)
    )
    gap, rise, mean_slope = w_i - w_j, f_i - f_j, slope_i / 2 + slope_j / 2

    # The mean slope serves if it explains the rise to within rounding. Where f is nearly straight
    # that includes rounding at the scale of the whole matrix, as in log(1 + w) for a tiny w.
    straight = abs(slope_i - slope_j) <= eps ** (1 / 3) * abs(mean_slope)
    largest = jnp.max(abs(w), axis=-1, initial=0)[..., None, None]
    scale = jnp.where(straight, largest, jnp.maximum(abs(w_i), abs(w_j)))
    rounding = 2 * eps * (abs(f_i) + abs(f_j) + abs(mean_slope) * scale)
    close = (gap == 0) | (jnp.isfinite(mean_slope) & (abs(rise - mean_slope * gap) <= rounding))

    diagonal = diagonal_mask(gap)
    differences = jnp.where(close, mean_slope, rise / jnp.where(close, 1, gap))
    repeated = close & ~diagonal & (abs(gap) <= _ROUNDING_GAP * eps * largest)
    marks = jnp.where(repeated, jnp.nan, 1).astype(differences.dtype)
    return _scale_tangent(jnp.where(diagonal, 0, differences), marks)


@jax.custom_jvp
def _scale_tangent(x: Array, factor: Array) -> Array:
    """`x`. A NaN `factor` marks second derivatives that could otherwise be finite but wrong."""
    return x


@_scale_tangent.defjvp
def _scale_tangent_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    return _scale_tangent(*primals), tangents[0] * primals[1]
