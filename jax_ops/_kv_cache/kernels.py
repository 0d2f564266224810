"""The decoding kernel's custom call, and the operands that it can serve."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops import _extension
from jax_ops._batch import batch_shape, with_few_axes
from jax_ops._primitive import Arrays, Kernel

_TARGET = "jax_ops_cached_attention"
NO_LIMIT = 2**31 - 1
# `kMostBatchAxes` in ffi/kv_cache/problem.h.
MOST_AXES = 6


def _why_unfit(
    query: jax.ShapeDtypeStruct, key: jax.ShapeDtypeStruct, *_: object, **__: object
) -> str | None:
    dim, largest = query.shape[-1], _extension.native.kv_cache_largest_dim
    if jax.export.is_symbolic_dim(dim) or dim % 8 or dim > largest:
        return f"query has the head dim {dim}, and the kernel takes multiples of 8 up to {largest}"
    return "the cache has a capacity of 0" if key.shape[1] == 0 else None


def _call(
    query: Array, key: Array, *others: Array, scale: float, left: int | None, right: int | None
) -> Arrays:
    # The kernel multiplies in half precision only where both sides have the same type.
    dtype = query.dtype if query.dtype == key.dtype else jnp.float32
    workspace = _extension.native.kv_cache_workspace_floats(query.shape[-1])
    batch = batch_shape([query, key, *others], query.ndim - 4)
    results = [
        jax.ShapeDtypeStruct((*batch, *query.shape[-4:]), dtype),
        jax.ShapeDtypeStruct((workspace,), jnp.float32),
    ]
    out, _ = jax.ffi.ffi_call(_TARGET, results)(
        query.astype(dtype),
        key,
        *others,
        scale=np.float32(scale),
        left=np.int32(NO_LIMIT if left is None else left),
        right=np.int32(NO_LIMIT if right is None else right),
    )
    return [out.astype(query.dtype)]


KERNELS = {"cuda": Kernel(with_few_axes(_call, core_rank=4, most=MOST_AXES), _why_unfit)}
