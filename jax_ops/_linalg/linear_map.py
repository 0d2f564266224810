"""A linear map with its own rule for the derivative in its parameters.

`jax.custom_jvp` cannot give that: transposing the map, as `grad` does, drops the rule.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

type Arrays = Sequence[Array]


@dataclasses.dataclass(frozen=True, repr=False)
class LinearMap:
    """Neither function may close over traced values.

    Attributes:
        apply: Maps `(parameters, inputs)` to outputs that are linear in the inputs.
        vary: Maps `(parameters, tangents, inputs)` to the outputs' tangents at fixed inputs.
            `tangents` is a dict, by index, of the parameters that move.
    """

    apply: Callable[[Arrays, Arrays], Arrays]
    vary: Callable[[Arrays, dict[int, Array], Arrays], Arrays]

    def __call__(self, parameters: Arrays, inputs: Arrays) -> Arrays:
        return _primitive.bind(*parameters, *inputs, map_=self, count=len(parameters))

    def __repr__(self) -> str:
        return "LinearMap"


def _evaluate(*operands: Array, map_: LinearMap, count: int) -> Arrays:
    return map_.apply(operands[:count], operands[count:])


def _result_types(*types: Any, **params: Any) -> Any:
    return jax.make_jaxpr(functools.partial(_evaluate, **params))(*types).out_avals


def _jvp(
    primals: Arrays, tangents: Sequence[Any], *, map_: LinearMap, count: int
) -> tuple[Arrays, Arrays]:
    parameters, inputs = primals[:count], primals[count:]
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    terms = []
    if moving_parameters := {i: t for i, t in moving.items() if i < count}:
        terms.append(map_.vary(parameters, moving_parameters, inputs))
    if len(moving) > len(moving_parameters):
        terms.append(map_(parameters, [ad.instantiate_zeros(t) for t in tangents[count:]]))
    return map_(parameters, inputs), [sum(xs[1:], xs[0]) for xs in zip(*terms, strict=True)]


def _transpose(cotangents: Sequence[Any], *operands: Any, map_: LinearMap, count: int) -> list[Any]:
    # An input that is known here is a zero tangent.
    types = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in operands[count:]]

    def transposed(linear: Callable[..., Arrays]) -> Callable[..., Arrays]:
        def call(*arguments: Any) -> Arrays:
            *fixed, outputs = arguments
            zeros = [ad.instantiate_zeros(ad.Zero(type_)) for type_ in types]
            return jax.linear_transpose(lambda *xs: list(linear(*fixed, xs)), *zeros)(list(outputs))

        return call

    pull_back = LinearMap(transposed(map_.apply), transposed(map_.vary))
    pulled = pull_back(operands[:count], [ad.instantiate_zeros(x) for x in cotangents])
    pairs = zip(operands[count:], pulled, strict=True)
    return [*[None] * count, *(x if ad.is_undefined_primal(old) else None for old, x in pairs)]


def _batch(
    axis: Any, operands: Arrays, dims: Sequence[int | None], *, map_: LinearMap, count: int
) -> tuple[Arrays, list[int | None]]:
    if all(dim is None for dim in dims):
        results = map_(operands[:count], operands[count:])
        return results, [None] * len(results)
    parameter_dims, input_dims = tuple(dims[:count]), tuple(dims[count:])

    def apply(parameters: Arrays, inputs: Arrays) -> Arrays:
        return jax.vmap(map_.apply, (parameter_dims, input_dims))(tuple(parameters), tuple(inputs))

    def vary(parameters: Arrays, tangents: dict[int, Array], inputs: Arrays) -> Arrays:
        in_axes = parameter_dims, {i: dims[i] for i in tangents}, input_dims
        return jax.vmap(map_.vary, in_axes)(tuple(parameters), tangents, tuple(inputs))

    results = LinearMap(apply, vary)(operands[:count], operands[count:])
    return results, [0] * len(results)


_primitive = core.Primitive("linear_map")
_primitive.multiple_results = True
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_result_types)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate))
