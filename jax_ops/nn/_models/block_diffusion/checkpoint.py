"""Makes a `BlockDiffusionModel` from a Clover checkpoint, and the checkpoint's contents from it."""

from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from jax_ops.nn._checkpoints.files import Checkpoint
from jax_ops.nn._checkpoints.placing import parts_of
from jax_ops.nn._checkpoints.reading import read_parameters
from jax_ops.nn._checkpoints.writing import Contents, weights_of, with_dtype
from jax_ops.nn._models.block_diffusion.clover import HISTORY_DECAY, read_config, write_config
from jax_ops.nn._models.block_diffusion.clover_defaults import read_defaults
from jax_ops.nn._models.block_diffusion.model import BlockDiffusionModel
from jax_ops.nn._models.config import Running, naming_missing_keys
from jax_ops.nn._models.origin import check_shapes


def read_clover(
    checkpoint: Checkpoint,
    mesh: Mesh | None,
    history_decay: bool | None,
    **running: Unpack[Running],
) -> BlockDiffusionModel:
    with naming_missing_keys(checkpoint.source.name):
        config = read_config(checkpoint.config, history_decay, **running)
        defaults = read_defaults(checkpoint.config, checkpoint.generation_config)
    model = nnx.eval_shape(lambda: BlockDiffusionModel(config, rngs=nnx.Rngs(0)))
    model._defaults = defaults
    read_parameters(model, model._checkpoint_names(), checkpoint.open(), mesh)
    for layer in model.layers:
        layer.experts.parts = parts_of(config.experts, mesh)
    return model


def clover_contents(model: BlockDiffusionModel, values: dict[tuple[Any, ...], Array]) -> Contents:
    origin = getattr(model, "_origin", None)
    config = write_config(model.config) if origin is None else origin.config
    described = nnx.eval_shape(lambda: BlockDiffusionModel(model.config, rngs=nnx.Rngs(0)))
    check_shapes(values, described, "its config")
    dtype = jnp.result_type(*{x.dtype for path, x in values.items() if path[-1] == "kernel"})
    values = {path: _narrowed(value, dtype) for path, value in values.items()}
    return Contents(
        with_dtype(config, dtype) | {HISTORY_DECAY: model.config.history_decay},
        None if origin is None else origin.generation_config,
        weights_of(model._checkpoint_names(), values),
    )


def _narrowed(value: Array, dtype: Any) -> Any:
    """The small parameters are float32 here. They go back to `dtype` unless training moved them."""
    if value.dtype.itemsize <= dtype.itemsize or value.ndim > 2:
        return value
    wide = np.asarray(value)
    narrow = wide.astype(dtype)
    return narrow if np.array_equal(narrow.astype(wide.dtype), wide) else value
