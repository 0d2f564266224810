"""Puts a weight on the devices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_AXIS = "model"
# These sum over what the projections before them split, so a branch needs one reduction.
_SPLIT_BY_INPUT = ("output", "down", "out", "shared_down")


def place(value: np.ndarray, path: tuple[Any, ...], mesh: Mesh | None) -> Array:
    """Waits for the copy, so that tensors do not queue up on the host."""
    if mesh is None:
        return jax.block_until_ready(jnp.asarray(value))
    sharding = NamedSharding(mesh, _split(path, value.shape, mesh))
    placed = jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])
    return jax.block_until_ready(placed)


def parts_of(size: int, mesh: Mesh | None) -> int:
    """Into how many parts `place` splits an axis of this size that is due to be split."""
    parts = 1 if mesh is None else mesh.shape.get(_AXIS, 1)
    return 1 if size % parts else parts


def _split(path: tuple[Any, ...], shape: tuple[int, ...], mesh: Mesh) -> PartitionSpec:
    if path[-1] == "kernel" and len(shape) == 2:
        axis = 0 if path[-2] in _SPLIT_BY_INPUT else 1
    elif path[-2:-1] == ("experts",):
        axis = 0
    else:
        return PartitionSpec()
    if parts_of(shape[axis], mesh) == 1:
        return PartitionSpec()
    return PartitionSpec(*(_AXIS if i == axis else None for i in range(len(shape))))
