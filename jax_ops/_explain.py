"""`explain`, which says what each call in a program will run on."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from jax_ops._linalg.acceleration import why_left_to_jax
from jax_ops._primitive import Operator

_FACTORIZATIONS = {"cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "lu", "qr", "schur"}
_FACTORIZATIONS |= {"svd", "tridiagonal"}
_KERNELS = {"cuda": "CUDA kernel", "cpu": "CPU kernel"}


@dataclasses.dataclass(frozen=True)
class Call:
    """The calls of one operator on one shape that take one route.

    Attributes:
        shape: That of the first operand, as is `dtype`.
        route: "CUDA kernel", "CPU kernel", "plain XLA" or "JAX's solver".
        reason: Why the route is no kernel of ours. Empty if it is one.
        count: How often the call stands in the program. A loop's body counts once.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    route: str
    reason: str
    count: int = 1


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table."""

    calls: tuple[Call, ...]

    def __repr__(self) -> str:
        if not self.calls:
            return "The program calls no operator of jax_ops, and no factorization."
        rows = [("call", "count", "shape", "dtype", "route", "why")]
        rows += [
            (x.name, str(x.count), str(x.shape), x.dtype, x.route, x.reason) for x in self.calls
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """The route of each of jax_ops' calls in `f(*args, **kwargs)`, and of JAX's factorizations.

    It lowers `f` for the device that the call would run on, and runs nothing. An array may be given
    as a `jax.ShapeDtypeStruct`. Arguments that are no arrays are static.
    """
    leaves, structure = jax.tree.flatten((args, kwargs))
    kinds = jax.Array | np.ndarray | jax.ShapeDtypeStruct
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, kinds)}

    def of_arrays(given: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(
            structure, [given.get(i, x) for i, x in enumerate(leaves)]
        )
        return f(*args, **kwargs)

    traced = jax.jit(of_arrays).trace(arrays)
    traced.lower()  # For the errors and warnings that a real call would give.
    return report(traced.jaxpr.jaxpr, _platform_of(list(arrays.values())))


def report(jaxpr: core.Jaxpr, platform: str) -> Report:
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    counts = collections.Counter(_calls(live, platform))
    return Report(tuple(dataclasses.replace(call, count=count) for call, count in counts.items()))


def _platform_of(arrays: list[Any]) -> str:
    placed = [
        x.sharding for x in arrays if getattr(x, "committed", isinstance(x, jax.ShapeDtypeStruct))
    ]
    shardings = [*filter(None, placed), jax.numpy.zeros(()).sharding]
    platform = next(iter(shardings[0].device_set)).platform
    return "cuda" if platform == "gpu" else platform


def _calls(jaxpr: core.Jaxpr, platform: str) -> Iterator[Call]:
    for eqn in jaxpr.eqns:
        operator, name = Operator.of(eqn.primitive), eqn.primitive.name
        if operator is None and name not in _FACTORIZATIONS:
            for inner in _inner_programs(eqn, platform):
                yield from _calls(inner, platform)
            continue
        types: list[Any] = [x.aval for x in eqn.invars]
        if operator is not None:
            name, other = f"jax_ops.{operator.name}", "plain XLA"
            reason = operator.why_no_kernel(platform, types, **dict(eqn.params["options"]))
            if eqn.params["implementation"] == "xla":
                reason = "implementation is 'xla'"
        else:
            reason = why_left_to_jax(eqn.primitive, platform, types[0], eqn.params)
            name, other = f"jax.lax.linalg.{name}", "JAX's solver"
        route = other if reason else _KERNELS[platform]
        yield Call(name, types[0].shape, str(types[0].dtype), route, reason or "")


def _inner_programs(eqn: core.JaxprEqn, platform: str) -> list[core.Jaxpr]:
    programs = list(core.jaxprs_in_params(eqn.params))
    # Of `lax.platform_dependent`'s branches, only one is lowered. None marks its default.
    if platforms := eqn.params.get("branches_platforms"):
        return [
            next(
                p for p, own in zip(programs, platforms, strict=True) if not own or platform in own
            )
        ]
    return programs
