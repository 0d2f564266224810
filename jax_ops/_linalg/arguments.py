"""What the factorizations do alike with their arguments and results."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ops._arguments import as_array, static_integer
from jax_ops._linalg.reference import Subset


def as_matrices(where: str, a: ArrayLike, *, square: bool = True) -> Array:
    a = as_array(where, a)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        rows = "n" if square else "m"
        raise ValueError(f"{where} has shape {a.shape}, expected [..., {rows}, n]")
    if jnp.issubdtype(a.dtype, jnp.inexact):
        return a
    return a.astype(jnp.float64 if a.dtype.itemsize == 8 else jnp.float32)


def widen(a: Array) -> Array:
    return a.astype(jnp.float32) if a.dtype.itemsize < 4 else a


def as_subset(name: str, subset_by_index: Any, n: int) -> Subset:
    if subset_by_index is None:
        return None
    where = f"{name}: subset_by_index"
    try:
        start, stop = subset_by_index
    except (TypeError, ValueError):
        raise TypeError(f"{where} is {subset_by_index!r}, expected (start, stop)") from None
    start, stop = static_integer(f"{where}[0]", start), static_integer(f"{where}[1]", stop)
    if not 0 <= start <= stop <= n:
        raise ValueError(f"{where} is {(start, stop)}, expected 0 <= start <= stop <= {n}")
    return None if (start, stop) == (0, n) else (start, stop)


@functools.cache
def result_type(function: Callable[..., Any]) -> Any:
    """JAX's own, which has no public name. The branches of a `cond` must return the same type."""
    return type(jax.eval_shape(function, jax.ShapeDtypeStruct((1, 1), jnp.float32)))
