"""The reference and its gradients, a few rows at a time, so that memory is linear in the length."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ops._batch import for_each_example
from jax_ops._kv_cache import reference
from jax_ops._primitive import Arrays, in_terms_of

MOST_ROWS = 256
# The axis that holds the rows of the query, the bias and the mask, by operand.
_ROW_AXES = {0: -3, 6: -2, 7: -2}


def attend(*operands: Array, **options: Any) -> Array:
    """One example."""

    def write(out: Array, start: Array, _: Array, count: int) -> Array:
        part = _attend_to_rows(_rows(operands, start, count), start, operands[0], options)
        return lax.dynamic_update_slice_in_dim(out, part, start, -3)

    if _is_short(operands[0]):
        return _attend_to_rows(operands, 0, operands[0], options)
    return _over_chunks(operands[0], write, jnp.zeros_like(operands[0]))


def gradients(moving: Sequence[int], operands: Arrays, cotangent: Array, **options: Any) -> Arrays:
    """Those of the operands in `moving`, each in its operand's shape, batch axes included."""

    def pull_back(parts: Arrays, start: Array | int, cotangent: Array) -> Arrays:
        function, moved = in_terms_of(
            lambda *xs: _attend_to_rows(xs, start, operands[0], options), parts, moving
        )
        return jax.vjp(function, *moved)[1](cotangent)

    def add(sums: Arrays, start: Array, is_new: Array, count: int) -> Arrays:
        own = lax.dynamic_slice_in_dim(cotangent, start, count, -3)
        own = jnp.where(lax.broadcast_in_dim(is_new, own.shape, [own.ndim - 3]), own, 0)
        terms = pull_back(_rows(operands, start, count), start, own)
        return [_add_rows(*each, start) for each in zip(moving, sums, terms, strict=True)]

    if _is_short(cotangent):
        return pull_back(operands, 0, cotangent)
    zeros: Arrays = [
        jnp.zeros_like(operands[i], None if _has_rows(i, operands[i]) else jnp.float32)
        for i in moving
    ]
    sums = _over_chunks(cotangent, add, zeros)
    return [x.astype(operands[i].dtype) for i, x in zip(moving, sums, strict=True)]


def _is_short(query: Array) -> bool:
    return jax.export.is_symbolic_dim(query.shape[-3]) or query.shape[-3] <= MOST_ROWS


def _over_chunks[C](query: Array, step: Callable[[C, Array, Array, int], C], carry: C) -> C:
    """The chunks have one size, so the last may repeat some rows. `step` is told which are new."""
    rows = query.shape[-3]
    chunks = -(-rows // MOST_ROWS)
    count = -(-rows // chunks)

    def body(carry: C, first_new: Array) -> tuple[C, None]:
        start = jnp.minimum(first_new, rows - count)
        return step(carry, start, start + lax.iota(jnp.int32, count) >= first_new, count), None

    return lax.scan(body, carry, count * lax.iota(jnp.int32, chunks))[0]


def _has_rows(index: int, operand: Array) -> bool:
    return index in _ROW_AXES and operand.shape[_ROW_AXES[index]] > 1


def _rows(operands: Arrays, start: Array, count: int) -> Arrays:
    return [
        lax.dynamic_slice_in_dim(x, start, count, _ROW_AXES[i]) if _has_rows(i, x) else x
        for i, x in enumerate(operands)
    ]


def _add_rows(index: int, total: Array, term: Array, start: Array) -> Array:
    if not _has_rows(index, total):
        return total + term.astype(total.dtype)
    axis = _ROW_AXES[index]
    old = lax.dynamic_slice_in_dim(total, start, term.shape[axis], axis)
    return lax.dynamic_update_slice_in_dim(total, old + term, start, axis)


def _attend_to_rows(
    parts: Arrays, start: Array | int, whole_query: Array, options: dict[str, Any]
) -> Array:
    later_rows = whole_query.shape[-3] - parts[0].shape[-3] - start
    function = functools.partial(reference.attend, later_rows=later_rows, **options)
    return for_each_example(function, whole_query.ndim - 4, *parts)[0]
