"""The kernels' custom calls, the operands that they can serve, and the choice between them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_ops import _extension
from jax_ops._batch import batch_shape, with_batch, with_few_axes
from jax_ops._kv_cache.reference import ABSENT
from jax_ops._primitive import Arrays, Kernel

_TARGET = "jax_ops_cached_attention"
NO_LIMIT = 2**31 - 1
# `kMostBatchAxes`, `kBlockSide` and `kLargestBlockedDim` in ffi/kv_cache/problem.h.
MOST_AXES, _TILE, _LARGEST_BLOCKED_DIM = 6, 64, 128
# The decoding kernel reads the keys once for this many queries. With few such tasks, it wins by
# splitting the slots over the device, which the blocked kernel does not.
_DECODED_AT_ONCE, _FEWEST_BLOCKED_TASKS = 8, 192


def _why_unfit(query: Any, key: Any, *_: object, **__: object) -> str | None:
    dim, largest = query.shape[-1], _extension.native.kv_cache_largest_dim
    if jax.export.is_symbolic_dim(dim) or dim % 8 or dim > largest:
        return f"query has the head dim {dim}, and the kernel takes multiples of 8 up to {largest}"
    return "the cache has a capacity of 0" if key.shape[1] == 0 else None


def _why_not_blocked(query: Any, key: Any) -> str | None:
    dim = query.shape[-1]
    if query.dtype != key.dtype or key.dtype == jnp.float32:
        return "the kernel needs the query and the cache both in bfloat16, or both in float16"
    if jax.export.is_symbolic_dim(dim) or dim > _LARGEST_BLOCKED_DIM:
        return f"query has the head dim {dim}, and the kernel takes up to {_LARGEST_BLOCKED_DIM}"
    return "query is empty" if 0 in query.shape[-4:] else None


def _why_no_backward(query: Any, key: Any, *_: object, **__: object) -> str | None:
    return _why_unfit(query, key) or _why_not_blocked(query, key)


def softmaxes_type(query: Any, key: Any) -> jax.ShapeDtypeStruct:
    """What the blocked kernel saves of one example. Where it cannot serve, a stand-in."""
    beams, kv_heads = query.shape[-4], key.shape[-2]
    tiles = 1 if _why_not_blocked(query, key) else _ceil(_queries_of_head(query, key), _TILE)
    return jax.ShapeDtypeStruct((beams, kv_heads, tiles, 2 * _TILE), jnp.float32)


def _queries_of_head(query: Any, key: Any) -> int:
    return query.shape[-3] * (query.shape[-2] // key.shape[-2])


def _ceil(count: int, each: int) -> int:
    return (count + each - 1) // each


def _is_blocked_faster(batch: tuple[int, ...], query: Array, key: Array) -> bool:
    if any(map(jax.export.is_symbolic_dim, (*batch, *query.shape, key.shape[-2]))):
        return False
    beams, stored, queries = query.shape[-4], key.shape[-4], _queries_of_head(query, key)
    tasks = stored * _ceil(beams // stored * queries, _DECODED_AT_ONCE)
    blocks = beams * _ceil(queries, 2 * _TILE)
    return tasks >= 2 * blocks and math.prod(batch) * key.shape[-2] * tasks >= _FEWEST_BLOCKED_TASKS


def _attributes(scale: float, left: int | None, right: int | None) -> dict[str, Any]:
    return {
        "scale": np.float32(scale),
        "left": np.int32(NO_LIMIT if left is None else left),
        "right": np.int32(NO_LIMIT if right is None else right),
    }


def _terms(bias: Array, mask: Array, dtype: DTypeLike) -> list[Array]:
    """As a kernel reads them: empty if absent, and the bias in `dtype` or else in float32."""
    bias, mask = (x[..., :0].astype(bool) if x.dtype == ABSENT else x for x in (bias, mask))
    return [bias if bias.dtype == dtype else bias.astype(jnp.float32), mask]


def _forward(*operands: Array, saves: bool = False, **options: Any) -> Arrays:
    query, key, *cache, bias, mask = operands
    batch = batch_shape(operands, query.ndim - 4)
    out, saved = with_batch(batch, query), softmaxes_type(query, key)
    saved = saved.update(shape=(*batch, *saved.shape))
    if not _why_not_blocked(query, key) and (saves or _is_blocked_faster(batch, query, key)):
        results = jax.ffi.ffi_call(_TARGET, [out, saved])(
            query,
            key,
            *cache,
            *_terms(bias, mask, key.dtype),
            blocked=True,
            **_attributes(**options),
        )
        return results[: 1 + saves]
    # The decoding kernel multiplies in half precision only where both sides have the same type.
    dtype = query.dtype if query.dtype == key.dtype else jnp.float32
    floats = _extension.native.kv_cache_workspace_floats(query.shape[-1])
    types = [out.update(dtype=dtype), jax.ShapeDtypeStruct((floats,), jnp.float32)]
    decoded, _ = jax.ffi.ffi_call(_TARGET, types)(
        query.astype(dtype), key, *cache, *_terms(bias, mask, jnp.float32), **_attributes(**options)
    )
    return [decoded.astype(query.dtype), jnp.zeros(saved.shape, saved.dtype)][: 1 + saves]


def _backward(*operands: Array, **options: Any) -> Arrays:
    query, key, value, entries, length, valid, bias, mask, out, softmaxes, cotangent = operands
    batch = batch_shape(operands, query.ndim - 4)
    by_beam = jax.ShapeDtypeStruct((*batch, query.shape[-4], *key.shape[-3:]), key.dtype)
    workspace = jax.ShapeDtypeStruct((*batch, *softmaxes.shape[-4:-1], _TILE), jnp.float32)
    call = jax.ffi.ffi_call(_TARGET, [with_batch(batch, query), by_beam, by_beam, workspace])
    of_query, *of_slots, _ = call(
        *(query, key, value, entries, length, valid, *_terms(bias, mask, key.dtype)),
        *(out, softmaxes, cotangent),
        **_attributes(**options),
    )
    return [of_query, *(_by_stored_row(x, entries, key.shape[-4]) for x in of_slots)]


def _by_stored_row(by_beam: Array, entries: Array, stored: int) -> Array:
    """Sums over the beams that read each slot. A scatter would add in no fixed order."""
    if by_beam.shape[-4] == 1:
        return by_beam
    rows = jnp.expand_dims(entries >> 1, (-5, -2, -1))
    shape = (*rows.shape[:-5], stored, *rows.shape[-4:])
    reads = rows == lax.broadcasted_iota(jnp.int32, shape, rows.ndim - 5)
    terms = jnp.where(reads, jnp.expand_dims(by_beam, -5), 0)
    return jnp.sum(terms, -4, jnp.float32).astype(by_beam.dtype)


FORWARD = {"cuda": Kernel(with_few_axes(_forward, core_rank=4, most=MOST_AXES), _why_unfit)}
BACKWARD = {"cuda": Kernel(with_few_axes(_backward, core_rank=4, most=MOST_AXES), _why_no_backward)}
