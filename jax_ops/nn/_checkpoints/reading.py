"""Fills a model's parameters from a checkpoint, a tensor at a time."""

from typing import Any

import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jax_ops.nn._checkpoints.files import Tensors
from jax_ops.nn._checkpoints.names import Names, Stored, stored_as
from jax_ops.nn._checkpoints.placing import place


def read_parameters(model: nnx.Module, names: Names, tensors: Tensors, mesh: Mesh | None) -> None:
    """Gives values to the parameters of `model`, which has only shapes so far."""
    params = {path: x for path, x in nnx.iter_graph(model) if isinstance(x, nnx.Param)}
    for path, param in params.items():
        value = _read(tensors, stored_as(names, path), param.shape).astype(param.dtype, order="C")
        param.set_value(place(value, path, mesh))
        del value


def read_untied_tables(
    model: Any, names: Names, tensors: Tensors, mesh: Mesh | None, *, has_head: bool
) -> None:
    """Token tables that the file holds once or holds equal stay tied, whatever the config says.

    With `has_head`, the file must hold an output head.
    """
    shared, like = stored_as(names, ("embedding",)), model.embedding
    for table, is_required in (("encoder_embedding", False), ("head", has_head)):
        if table not in names:
            continue
        own = stored_as(names, (table,))
        name = _name_in(tensors, own)
        if name == _name_in(tensors, shared) or not (is_required or name in tensors):
            continue
        value = _read(tensors, own, like.shape)
        if not np.array_equal(value, _read(tensors, shared, like.shape)):
            param = nnx.Param(place(value.astype(like.dtype), (table,), mesh))
            setattr(model, table, nnx.data(param))


def _name_in(tensors: Tensors, stored: Stored) -> str:
    return next((name for name in stored.read_from if name in tensors), stored.name)


def _read(tensors: Tensors, stored: Stored, shape: tuple[int, ...]) -> np.ndarray:
    name = _name_in(tensors, stored)
    if stored.is_zero_if_absent and name not in tensors:
        return np.zeros(shape)
    return stored.from_file(tensors.tensor(name, stored.shape_in_file(shape)))
