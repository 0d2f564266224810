"""qr as users call it."""

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._arguments import require_choice
from jax_ops._linalg._qr.primitive import factor
from jax_ops._linalg.arguments import as_matrices, result_type, widen
from jax_ops._primitive import Implementation


def qr(a: ArrayLike, mode: str = "reduced", *, implementation: Implementation = None) -> Any:
    """`a = Q R`, with LAPACK's signs: a drop-in for `jnp.linalg.qr`.

    Args:
        a: Matrices of shape `[..., m, n]`. Let k = min(m, n).
        mode: "reduced" (also "full") gives Q `[..., m, k]` and R `[..., k, n]`, "complete" gives Q
            `[..., m, m]` and R `[..., m, n]`, and "r" gives the reduced R alone. "raw" gives
            LAPACK's reflectors and their factors, from JAX's solver.
        implementation: "cuda" insists on the CUDA kernels and "xla" on JAX's solver. None takes
            the kernels wherever they fit.

    Returns:
        The pair `(Q, R)`, or R. A matrix that is not finite gives NaN.
    """
    require_choice("qr: mode", mode, ("reduced", "complete", "r", "raw", "full"))
    a = as_matrices("qr: a", a, square=False)
    mode = "reduced" if mode == "full" else mode
    factors = [
        x.astype(a.dtype) for x in factor(widen(a), mode=mode, implementation=implementation)
    ]
    return factors[0] if mode == "r" else result_type(jnp.linalg.qr)(*factors)
