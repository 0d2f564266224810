"""Puts a weight on the devices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_AXIS = "model"
# These sum over what the projections before them split, so a branch needs one reduction.
_SPLIT_BY_INPUT = ("output", "down")


def place(value: np.ndarray, path: tuple[Any, ...], mesh: Mesh | None) -> Array:
    """Waits for the copy, so that tensors do not queue up on the host."""
    if mesh is None:
        return jax.block_until_ready(jnp.asarray(value))
    sharding = NamedSharding(mesh, _split(path, value.shape, mesh.shape.get(_AXIS, 1)))
    placed = jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])
    return jax.block_until_ready(placed)


def _split(path: tuple[Any, ...], shape: tuple[int, ...], parts: int) -> PartitionSpec:
    if parts == 1 or path[-1] != "kernel" or len(shape) != 2:
        return PartitionSpec()
    axis = 0 if path[-2] in _SPLIT_BY_INPUT else 1
    if shape[axis] % parts:
        return PartitionSpec()
    return PartitionSpec(_AXIS, None) if axis == 0 else PartitionSpec(None, _AXIS)
