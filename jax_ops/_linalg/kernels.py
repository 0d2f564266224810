"""eigh's custom calls, and the matrices that each can solve."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_ops import _extension
from jax_ops._linalg.reference import Subset, Triangle, select
from jax_ops._primitive import Arrays, Kernel

# A batch of symbolic size gets the workspace of an endless one, which is still bounded.
_ENDLESS_BATCH = 2**40


def solvers_for(dtype: DTypeLike) -> Any:
    """The extension's limits, workspace sizes and plans for one dtype."""
    return getattr(_extension.native.linalg, jnp.dtype(dtype).name)


def most_matrices(a: Array) -> int:
    count = math.prod(a.shape[:-2])
    return _ENDLESS_BATCH if jax.export.is_symbolic_dim(count) else count


def _why_unfit(platform: str, a: jax.ShapeDtypeStruct, **_: object) -> str | None:
    solvers, n = solvers_for(a.dtype), a.shape[-1]
    if jax.export.is_symbolic_dim(n):
        return f"a has the symbolic size n = {n}, and the kernels need a known one"
    limit = solvers.tiny_limit if platform == "cpu" else solvers.limit
    return f"a has n = {n}, and the {a.dtype} kernels end at {limit}" if n > limit else None


def call(
    platform: str, a: Array, *, triangle: Triangle, vectors: bool, subset: Subset = None
) -> Arrays:
    solvers, (*batch, n, _) = solvers_for(a.dtype), a.shape
    if subset is not None and n <= solvers.small_limit:
        # These solvers find everything in one launch.
        return [select(x, subset) for x in call(platform, a, triangle=triangle, vectors=vectors)]
    first, stop = subset or (0, n)
    count = stop - first
    results = [
        jax.ShapeDtypeStruct((*batch, count), jnp.finfo(a.dtype).dtype),
        jax.ShapeDtypeStruct((*batch, n, count) if vectors else (0,), a.dtype),
    ]
    if platform == "cuda":
        size = solvers.eigh_workspace_bytes(most_matrices(a), n, count if vectors else 0)
        results.append(jax.ShapeDtypeStruct((size,), jnp.uint8))
    solve = jax.ffi.ffi_call("jax_ops_eigh", results)
    return solve(a, triangle=np.int32(triangle), first=np.int32(first))[: 2 if vectors else 1]


KERNELS = {
    platform: Kernel(functools.partial(call, platform), functools.partial(_why_unfit, platform))
    for platform in ("cpu", "cuda")
}
