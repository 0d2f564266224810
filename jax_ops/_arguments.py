"""Checks that the families share. `where` names the function and argument, as in "eigh: a"."""

import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array


def as_array(where: str, x: Any) -> Array:
    """Like `jax.numpy`'s functions, this refuses lists."""
    if not (hasattr(x, "dtype") or hasattr(x, "__jax_array__")):
        raise TypeError(f"{where} is {type(x).__name__}, expected an array")
    return jnp.asarray(x)


def require_type(where: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{where} is {type(value).__name__}, expected a {kind.__name__}")


def require_choice(where: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{where} is {value!r}, expected {' or '.join(map(repr, choices))}")


def static_integer(where: str, value: Any, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{where} is {value!r}, expected a static integer") from None
    if least is not None and number < least:
        raise ValueError(f"{where} is {number}, expected at least {least}")
    return number
