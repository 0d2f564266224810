"""Argument checks. `where` names the function and the argument, as in "KVCache.append: key"."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_ops._arguments import static_integer

DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
_FLAG = (jnp.bool, jnp.integer)
_KINDS = {
    jnp.floating: "a floating-point one",
    jnp.integer: "an integer one",
    _FLAG: "bool or an integer one",
}


def array(where: str, x: Any, kind: Any, shape: tuple[int | str, ...] | None = None) -> Array:
    """`x` as an array with a dtype of that kind. A name in `shape` stands for any size."""
    try:
        x = jnp.asarray(x)
    except (TypeError, ValueError):
        raise TypeError(f"{where} is {type(x).__name__}, expected an array") from None
    if not any(jnp.issubdtype(x.dtype, k) for k in jax.tree.leaves(kind)):
        raise TypeError(f"{where} has dtype {x.dtype}, expected {_KINDS[kind]}")
    if shape is not None and (
        x.ndim != len(shape)
        or any(not isinstance(n, str) and n != m for n, m in zip(shape, x.shape, strict=True))
    ):
        raise ValueError(f"{where} has shape {x.shape}, expected [{', '.join(map(str, shape))}]")
    return x


def flags(where: str, x: Any, shape: tuple[int | str, ...] | None = None) -> Array:
    """`x` as bool, from bool or from a tokenizer's zeros and ones.

    Other numbers are refused where they are known: an additive mask would come out inverted.
    """
    given = array(where, x, _FLAG, shape)
    values = None if given.dtype == bool else known(x)
    if values is not None and (wrong := values[(values != 0) & (values != 1)]).size:
        raise ValueError(f"{where} holds {wrong[0]}, expected only 0 and 1")
    return given.astype(bool)


def supported(where: str, dtype: DTypeLike) -> None:
    if jnp.dtype(dtype) not in DTYPES:
        raise TypeError(f"{where} is {jnp.dtype(dtype)}, expected float32, bfloat16 or float16")


def size(where: str, n: Any, least: int = 0) -> Any:
    """A whole number that is known while tracing, or one of `jax.export`'s symbolic sizes."""
    return n if jax.export.is_symbolic_dim(n) else static_integer(where, n, least)


def known(x: Any) -> np.ndarray | None:
    """The value of `x`, unless some of it is traced or lies with another process."""
    for leaf in jax.tree.leaves(x):
        if isinstance(leaf, jax.core.Tracer):
            return None
        if isinstance(leaf, Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            return None
    return np.asarray(x)
