"""The user's function of one eigenvalue: traced once, checked, and applied to whole spectra."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.typing import ArrayLike

from jax_ops._primitive import Arrays

_REDUCTIONS = {"argmax", "argmin", "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "sort"}
_REDUCTIONS |= {f"reduce_{x}" for x in ("and", "max", "min", "or", "prod", "sum", "xor")}


@dataclasses.dataclass(frozen=True)
class ScalarFunction:
    """Its parameters are the arrays that it closed over, and then `args` with the batch's shape."""

    jaxpr: Any
    closed_over: int

    @property
    def dtype(self) -> Any:
        return self.jaxpr.outvars[0].aval.dtype

    def __call__(self, w: Array, parameters: Arrays) -> Array:
        constants, args = parameters[: self.closed_over], parameters[self.closed_over :]
        function = core.jaxpr_as_fun(core.ClosedJaxpr(self.jaxpr, constants))
        function = jax.vmap(function, [0, *[None] * len(args)])
        for _ in w.shape[:-1]:
            function = jax.vmap(function)
        return function(w, *args)[0]


def trace(
    f: Callable[..., ArrayLike], w: Array, args: Arrays
) -> tuple[ScalarFunction, list[Array]]:
    """The function and its parameters. Each call traces anew, since `f` may read variables."""

    def scalar(eigenvalue: Array, *scalars: Array) -> Array:
        value = jnp.asarray(f(eigenvalue, *scalars))
        if value.ndim:
            raise ValueError(f"matrix_function: f returned shape {value.shape}, expected a scalar")
        return value.astype(jnp.result_type(w, 1j) if jnp.iscomplexobj(value) else w.dtype)

    def element_of(x: Array) -> Any:
        type_ = jax.typeof(x)
        return type_.update(shape=(), sharding=type_.sharding.update(spec=jax.P()))

    closed = jax.make_jaxpr(scalar)(*map(element_of, (w, *args)))
    _refuse_reductions(closed.jaxpr, [True, *[False] * len(args)])
    return ScalarFunction(closed.jaxpr, len(closed.consts)), [*closed.consts, *args]


def _refuse_reductions(jaxpr: Any, is_eigenvalue: Sequence[bool]) -> None:
    """Follows the eigenvalue for as long as it is one number, which no one means to reduce."""
    lone = {x for x, flag in zip(jaxpr.invars[::-1], is_eigenvalue[::-1], strict=False) if flag}
    for eqn in jaxpr.eqns:
        flags = [not isinstance(x, core.Literal) and x in lone for x in eqn.invars]
        if not any(flags):
            continue
        if eqn.primitive.name in _REDUCTIONS:
            raise ValueError(
                f"matrix_function: f applies {eqn.primitive.name} to its eigenvalue, but sees only "
                "one at a time. For a threshold relative to the largest use rtol, and pass other "
                "functions of the spectrum, such as the trace, in args"
            )
        for inner in core.jaxprs_in_params(eqn.params):
            _refuse_reductions(inner, flags)
        shapes = [x.aval.shape for x, flag in zip(eqn.invars, flags, strict=True) if not flag]
        if not any(shapes):
            lone |= {x for x in eqn.outvars if x.aval.size == 1}
