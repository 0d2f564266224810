"""Match attention's custom calls, and the operands that they serve."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops import _extension
from jax_ops._batch import batch_shape, with_batch, with_few_axes
from jax_ops._match_attention.reference import Similarity, window_shape
from jax_ops._primitive import Arrays, Kernel

_CORE_RANK = 4
# The backward pass takes this much workspace at most, unless a single head needs more.
_WORKSPACE_BYTES = 160 * 2**20
_MOST_BACKWARD_VECTORS = 2**31 - 1


def result_types(
    query: jax.ShapeDtypeStruct, *_: Any, radius: tuple[int, int], return_weights: bool, **__: Any
) -> list[jax.ShapeDtypeStruct]:
    """The result's type, and the weights' if they are wanted."""
    sizes = [query.shape[-1], math.prod(window_shape(radius))][: 1 + return_weights]
    return [jax.ShapeDtypeStruct((*query.shape[:-1], size), query.dtype) for size in sizes]


def _why_unfit(
    query: jax.ShapeDtypeStruct,
    key: jax.ShapeDtypeStruct,
    value: jax.ShapeDtypeStruct,
    position: jax.ShapeDtypeStruct,
    *_: Any,
    radius: tuple[int, int],
    **__: Any,
) -> str | None:
    native, depth, sizes = _extension.native, query.shape[-1], (*query.shape, *key.shape)
    step, deepest = native.match_attention_depth_step, native.match_attention_max_depth
    shapes = f"query and key have the shapes {query.shape} and {key.shape}"
    if query.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        return f"query has dtype {query.dtype}, and the kernels take float32, bfloat16 or float16"
    if position.dtype != jnp.float32:
        return f"position has dtype {position.dtype}, and the kernels take float32"
    if max(radius) > native.match_attention_max_radius:
        return f"radius is {radius}, and the kernels end at {native.match_attention_max_radius}"
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return f"{shapes}, and the kernels need known sizes"
    if depth not in range(step, deepest + 1, step):
        return f"query has D = {depth}, and the kernels take multiples of {step} up to {deepest}"
    if max(sizes) > native.match_attention_max_side:
        return f"{shapes}, and the kernels' axes end at {native.match_attention_max_side}"
    return None


def _why_no_backward(
    query: jax.ShapeDtypeStruct, key: jax.ShapeDtypeStruct, *others: Any, **options: Any
) -> str | None:
    if cause := _why_unfit(query, key, *others, **options):
        return cause
    vectors = max(math.prod(x.shape[:-1]) for x in (query, key))
    if vectors > _MOST_BACKWARD_VECTORS:
        return (
            f"query or key has {vectors} vectors, and the kernel ends at {_MOST_BACKWARD_VECTORS}"
        )
    return None


def _with_full_batch(operands: Arrays) -> list[jax.ShapeDtypeStruct]:
    batch = batch_shape(operands, operands[0].ndim - _CORE_RANK)
    return [with_batch(batch, x) for x in operands]


def _attributes(
    *, radius: tuple[int, int], similarity: Similarity, scale: float, **_: Any
) -> dict[str, Any]:
    return {
        "radius_x": np.int32(radius[0]),
        "radius_y": np.int32(radius[1]),
        "similarity": similarity,
        "scale": np.float32(scale),
    }


def _forward(*operands: Array, **options: Any) -> Arrays:
    results = result_types(*_with_full_batch(operands), **options)
    return jax.ffi.ffi_call("jax_ops_match_attention", results)(*operands, **_attributes(**options))


def _workspace(
    query: jax.ShapeDtypeStruct, key: jax.ShapeDtypeStruct, radius: tuple[int, int]
) -> list[jax.ShapeDtypeStruct]:
    """The factors and indices of some planes, each one head of one example.

    As two arrays, they fit more easily into buffers that XLA has idle.
    """
    *batch, height, width, heads, _ = query.shape
    factors = 2 * height * width * math.prod(window_shape(radius))
    indices = height * width + 2 * math.prod(key.shape[-4:-2]) + 3
    planes, at_once = math.prod(batch) * heads, max(_WORKSPACE_BYTES // 4 // (factors + indices), 1)
    if not jax.export.is_symbolic_dim(planes):
        at_once = min(at_once, planes)
    return [
        jax.ShapeDtypeStruct((at_once, factors), jnp.float32),
        jax.ShapeDtypeStruct((at_once, indices), jnp.uint32),
    ]


def _backward(*operands: Array, **options: Any) -> Arrays:
    gradients = _with_full_batch(operands)[:4]
    workspace = _workspace(gradients[0], gradients[1], options["radius"])
    call = jax.ffi.ffi_call("jax_ops_match_attention_backward", [*gradients, *workspace])
    return call(*operands, **_attributes(**options))[:4]


FORWARD_KERNELS = {"cuda": Kernel(with_few_axes(_forward, core_rank=_CORE_RANK), _why_unfit)}
BACKWARD_KERNELS = {
    "cuda": Kernel(with_few_axes(_backward, core_rank=_CORE_RANK), _why_no_backward)
}
