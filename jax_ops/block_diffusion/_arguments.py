"""Checks of arguments, whose errors name the argument, what it was and what was expected."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ops._arguments import static_integer

_FLOATS = (jnp.bfloat16, jnp.float32, jnp.float64)
_INT32 = np.iinfo(np.int32)


class Arrays:
    """The arrays of one call. The first array that has a named axis sets its size."""

    def __init__(self, op: str) -> None:
        self.sizes: dict[str, int] = {}
        self._op = op
        self._batch: tuple[int, ...] = ()

    def floats(self, name: str, value: ArrayLike, *axes: str) -> Array:
        x = jnp.asarray(value)
        if x.dtype not in _FLOATS:
            raise TypeError(
                f"{self._op}: {name} has dtype {x.dtype}, expected float32, bfloat16 or float64"
            )
        return self._shaped(name, x, axes)

    def integers(self, name: str, value: ArrayLike, *axes: str) -> Array:
        x = jnp.asarray(value)
        if not jnp.issubdtype(x.dtype, jnp.integer):
            raise TypeError(f"{self._op}: {name} has dtype {x.dtype}, expected integers")
        if not np.can_cast(x.dtype, np.int32):
            x = jnp.clip(x, max(jnp.iinfo(x.dtype).min, _INT32.min), _INT32.max)
        return self._shaped(name, x.astype(jnp.int32), axes)

    def lengths(self, value: ArrayLike | None) -> Array:
        return self.integers("lengths", self.sizes["T"] if value is None else value)

    def _shaped(self, name: str, x: Array, axes: tuple[str, ...]) -> Array:
        rank = x.ndim - len(axes)
        expected = ", ".join(f"{a} = {self.sizes[a]}" if a in self.sizes else a for a in axes)
        if rank < 0 or any(
            self.sizes.setdefault(axis, size) != size
            for axis, size in zip(axes, x.shape[rank:], strict=True)
        ):
            raise ValueError(f"{self._op}: {name} has shape {x.shape}, expected [..., {expected}]")
        try:
            self._batch = jnp.broadcast_shapes(self._batch, x.shape[:rank])
        except ValueError:
            raise ValueError(
                f"{self._op}: {name} has the leading axes {x.shape[:rank]}, "
                f"expected some that broadcast with {self._batch}"
            ) from None
        return x


def static_int32(op: str, name: str, value: Any) -> int:
    number = static_integer(f"{op}: {name}", value)
    if not _INT32.min <= number <= _INT32.max:
        raise ValueError(f"{op}: {name} is {number}, expected an integer of 32 bits")
    return number


def static_ids(op: str, name: str, values: Iterable[int]) -> tuple[int, ...]:
    """The distinct ids in ascending order."""
    try:
        return tuple(sorted({operator.index(value) for value in values}))
    except TypeError:
        raise TypeError(
            f"{op}: {name} is {values!r}, expected a sequence of static integers"
        ) from None


def static_number(op: str, name: str, value: Any, *, least: float | None = None) -> float:
    try:
        finite = math.isfinite(value)
    except TypeError:
        raise TypeError(f"{op}: {name} is {value!r}, expected a static number") from None
    if not finite or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least}"
        raise ValueError(f"{op}: {name} is {value}, expected a finite number{bound}")
    return float(value)


def widest(*arrays: Array) -> Any:
    """The dtype that holds all the floating-point arrays exactly, under any promotion rules."""
    return max((x.dtype for x in arrays), key=lambda dtype: dtype.itemsize)


def accumulator(x: Any) -> Any:
    """The dtype to compute in for `x`."""
    return jnp.float64 if x.dtype == jnp.float64 else jnp.float32
