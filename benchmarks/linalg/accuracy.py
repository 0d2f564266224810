"""How far a computed eigendecomposition is from an exact one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Errors(NamedTuple):
    """One figure for each matrix, with eps that of the eigenvalues' dtype.

    Attributes:
        residual: |AV - VW| / |A| in the 1-norm, in units of n * eps.
        orthogonality: |V^H V - I| in the 1-norm, in units of n * eps.
        frobenius: |AV - VW| / |A| in the Frobenius norm, in units of eps.
        overlap: |V^H V - I| / |I| in the Frobenius norm, in units of eps.
    """

    residual: np.ndarray
    orthogonality: np.ndarray
    frobenius: np.ndarray
    overlap: np.ndarray


def errors(a: Array | np.ndarray, w: Array | np.ndarray, v: Array | np.ndarray) -> Errors:
    """The errors of `w, v = eigh(a)` for Hermitian `a`, computed in float64 on the device."""
    n, eps = a.shape[-1], float(jnp.finfo(w.dtype).eps)
    with jax.enable_x64():
        residual, orthogonality, frobenius, overlap = jax.device_get(_norms(a, w, v))
    return Errors(residual / (n * eps), orthogonality / (n * eps), frobenius / eps, overlap / eps)


def compile_errors(a: jax.ShapeDtypeStruct) -> None:
    """Compiles `errors` ahead of its use on matrices like `a`."""
    with jax.enable_x64():
        _norms.lower(a, jax.ShapeDtypeStruct(a.shape[:-1], jnp.finfo(a.dtype).dtype), a).compile()


# This runs once or twice for each shape, so tuning its products would never pay.
@jax.jit(compiler_options={"xla_gpu_autotune_level": 0})
def _norms(a: Array, w: Array, v: Array) -> tuple[Array, ...]:
    a, w, v = (x.astype(jnp.promote_types(x.dtype, jnp.float64)) for x in (a, w, v))
    misfit = a @ v - v * w[..., None, :]
    overlap = v.conj().mT @ v
    overlap -= jnp.broadcast_to(jnp.eye(v.shape[-1], dtype=v.dtype), overlap.shape)
    # Dividing by the largest entry keeps the squares of double-precision input in range.
    largest = jnp.max(abs(a), axis=(-2, -1), keepdims=True)
    a, misfit = (abs(x) / jnp.where(largest == 0, 1, largest) for x in (a, misfit))

    def relative(order: int | str) -> Array:
        size = jnp.linalg.matrix_norm(a, ord=order)
        return jnp.linalg.matrix_norm(misfit, ord=order) / jnp.where(size == 0, 1, size)

    spread = jnp.linalg.matrix_norm(overlap) / v.shape[-1] ** 0.5
    return relative(1), jnp.linalg.matrix_norm(overlap, ord=1), relative("fro"), spread
