"""Fills a model's parameters from a checkpoint, a tensor at a time."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ops.nn._checkpoints.files import Checkpoint
from jax_ops.nn._checkpoints.names import Names, Stored, stored_as


def read_parameters(model: nnx.Module, names: Names, checkpoint: Checkpoint) -> None:
    """Gives values to the parameters of `model`, which may have only shapes so far."""
    for path, param in list(nnx.iter_graph(model)):
        if isinstance(param, nnx.Param):
            value = _read(checkpoint, stored_as(names, path), param.shape)
            param.set_value(jnp.asarray(value.astype(param.dtype, order="C")))


def read_unless_tied(
    checkpoint: Checkpoint, own: Stored, shared: Stored, like: nnx.Param, *, is_required: bool
) -> nnx.Param | None:
    """The tensor `own`, or None if the file leaves it out or holds it equal to `shared`."""
    name = _name_in(checkpoint, own)
    if name == _name_in(checkpoint, shared) or not (is_required or name in checkpoint):
        return None
    value = _read(checkpoint, own, like.shape)
    if np.array_equal(value, _read(checkpoint, shared, like.shape)):
        return None
    return nnx.Param(jnp.asarray(value.astype(like.dtype)))


def _name_in(checkpoint: Checkpoint, stored: Stored) -> str:
    return next((name for name in stored.read_from if name in checkpoint), stored.name)


def _read(checkpoint: Checkpoint, stored: Stored, shape: tuple[int, ...]) -> np.ndarray:
    name = _name_in(checkpoint, stored)
    if stored.is_zero_if_absent and name not in checkpoint:
        return np.zeros(shape)
    return stored.from_file(checkpoint.tensor(name, stored.shape_in_file(shape)))
