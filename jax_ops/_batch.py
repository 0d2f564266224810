"""The batch axes, which lead every operand and have size 1 where it is shared."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# `Batch::kMostAxes` in ffi/common/batch.h.
MOST_AXES = 16


def batch_shape(operands: Sequence[Any], rank: int) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(x.shape[:rank] for x in operands))


def with_batch(batch: tuple[int, ...], x: Any) -> jax.ShapeDtypeStruct:
    """The type of `x` if no example shared it."""
    return jax.ShapeDtypeStruct((*batch, *x.shape[len(batch) :]), x.dtype)


def for_each_example(
    function: Callable[..., Sequence[Array]], rank: int, *operands: Array
) -> Sequence[Array]:
    """Maps `function` over the first `rank` axes. Shared operands are not broadcast."""
    if rank == 0:
        return list(function(*operands))
    (size,) = batch_shape(operands, 1)
    axes = [0 if x.shape[0] == size else None for x in operands]
    unshared = [x[0] if axis is None else x for x, axis in zip(operands, axes, strict=True)]
    return jax.vmap(functools.partial(for_each_example, function, rank - 1), axes)(*unshared)


def with_few_axes(
    call: Callable[..., Sequence[Array]], *, core_rank: int, most: int = MOST_AXES
) -> Callable[..., Sequence[Array]]:
    """Lets `call`, which takes at most `most` batch axes that are longer than 1, take any number.

    Neighbouring axes are merged. That is free unless an operand is shared along only one of the
    two, and so must be copied along it; the pairs that copy least go first.

    Args:
        core_rank: That of the first operand.
    """

    def folded(*operands: Array, **options: Any) -> Sequence[Array]:
        rank = operands[0].ndim - core_rank
        batch = batch_shape(operands, rank)
        if sum(size != 1 for size in batch) <= most:
            return call(*operands, **options)
        unit_axes = [axis for axis, size in enumerate(batch) if size == 1]
        arrays = [_unsharded(x).squeeze(unit_axes) for x in operands]
        for left in range(rank - len(unit_axes), most, -1):
            sizes = batch_shape(arrays, left)
            axis = min(range(left - 1), key=lambda axis: _bytes_merged(arrays, sizes, axis))
            arrays = [_merged(x, sizes, axis) for x in arrays]
        return [y.reshape(*batch, *y.shape[most:]) for y in call(*arrays, **options)]

    return folded


def _unsharded(x: Array) -> Array:
    """On a mesh of one device an operand's type still names mesh axes, which bar some reshapes."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def _mergeable_shape(x: Array, sizes: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """The shape that `x` needs before its axes `axis` and `axis + 1` can become one."""
    if x.shape[axis : axis + 2] == (1, 1):
        return x.shape
    return (*x.shape[:axis], *sizes[axis : axis + 2], *x.shape[axis + 2 :])


def _merged(x: Array, sizes: tuple[int, ...], axis: int) -> Array:
    return jax.lax.collapse(jnp.broadcast_to(x, _mergeable_shape(x, sizes, axis)), axis, axis + 2)


def _bytes_merged(arrays: Sequence[Array], sizes: tuple[int, ...], axis: int) -> int:
    """What `arrays` take after that merge. Symbolic sizes cannot be compared, so count as 2."""
    return sum(
        x.itemsize
        * math.prod(n if isinstance(n, int) else 2 for n in _mergeable_shape(x, sizes, axis))
        for x in arrays
    )
