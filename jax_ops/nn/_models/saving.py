"""Saves a model as transformers does."""

import os
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_ops.nn._checkpoints.files import (
    ADAPTER_FILES,
    CONFIG,
    GENERATION_CONFIG,
    WEIGHT_FILES,
    Source,
)
from jax_ops.nn._checkpoints.names import stored_as
from jax_ops.nn._checkpoints.replacing import replacing
from jax_ops.nn._checkpoints.writing import (
    Contents,
    Weight,
    weights_of,
    with_dtype,
    write_json,
    write_shards,
)
from jax_ops.nn._generation.settings import checkpoint_settings
from jax_ops.nn._models.architectures import ARCHITECTURES, abstract_model
from jax_ops.nn._models.block_diffusion.checkpoint import clover_contents
from jax_ops.nn._models.block_diffusion.model import BlockDiffusionModel
from jax_ops.nn._models.config import Running
from jax_ops.nn._models.language_model import LanguageModel
from jax_ops.nn._models.origin import Origin, check_shapes, origin_of

type _Values = dict[tuple[Any, ...], Array]

_OPTIONAL_TABLES = ("head", "encoder_embedding")


def save_pretrained(
    model: LanguageModel | BlockDiffusionModel, folder: str | os.PathLike[str]
) -> None:
    """Writes a model from `load_pretrained`, which both it and transformers can then load.

    The weights keep their dtype, and the configs every key of the checkpoint's. They replace an
    earlier model in `folder`, which stays whole if saving fails. Other files there are kept.
    A `BlockDiffusionModel` may also be one that you built, if Clover's format can express it.
    """
    if not isinstance(model, BlockDiffusionModel):
        origin_of(model)
    folder = Path(folder).expanduser()
    params = {path: x for path, x in nnx.iter_graph(model) if isinstance(x, nnx.Variable)}
    if any(isinstance(param, nnx.LoRAParam) for param in params.values()):
        raise ValueError(
            "model has unmerged adapters; call merge_lora first to save it whole, or save_adapter "
            "to save only them"
        )
    if folder.exists() and Source(folder).has(*ADAPTER_FILES):
        raise FileExistsError(
            f"{folder} holds an adapter, which loading would apply to these weights; save to "
            "another folder, or remove the adapter's files"
        )
    values = {path: param.get_value() for path, param in params.items()}
    if isinstance(model, BlockDiffusionModel):
        contents = clover_contents(model, values)
    else:
        contents = _contents(model, values)
    with replacing(folder, [CONFIG, GENERATION_CONFIG, *WEIGHT_FILES]) as draft:
        write_json(draft / CONFIG, contents.config)
        if contents.generation_config is not None:
            write_json(draft / GENERATION_CONFIG, contents.generation_config)
        write_shards(draft, contents.weights)


def _contents(model: LanguageModel, values: _Values) -> Contents:
    origin = origin_of(model)
    running = Running(dtype=jnp.float32, param_dtype=jnp.float32)
    described = abstract_model(origin.address, origin.config, running)
    for table in _OPTIONAL_TABLES:
        if (table,) in values and table in model._checkpoint_names():
            setattr(described, table, nnx.data(nnx.Param(described.embedding.get_value())))
    check_shapes(values, described, f"the config of {origin.address}")
    # transformers casts every weight to this, so it must hold them all.
    dtype = jnp.result_type(*{value.dtype for value in values.values()})
    classes = {"architectures": [ARCHITECTURES[origin.config["model_type"]].class_name]}
    return Contents(
        with_dtype(origin.config | classes, dtype),
        _generation_config(model, origin),
        _weights(model, values, origin),
    )


def _weights(model: LanguageModel, values: _Values, origin: Origin) -> dict[str, Weight]:
    names = model._checkpoint_names()
    weights = weights_of(names, values)
    if model._is_untied(origin.config):
        # Tables that loading tied for being equal, and that transformers would leave random.
        shared = stored_as(names, ("embedding",))
        inputs = (
            shared.read_from if ARCHITECTURES[origin.config["model_type"]].unties_inputs else ()
        )
        for name in (stored_as(names, ("head",)).name, *inputs):
            weights.setdefault(name, weights[shared.name])
    return weights


def _generation_config(model: LanguageModel, origin: Origin) -> dict[str, Any] | None:
    """The checkpoint's, with any change that was made to `model.generation_settings`."""
    loaded = dict(checkpoint_settings(origin.config, origin.generation_config))
    current = dict(model.generation_settings)
    if current == loaded:
        return origin.generation_config
    file = origin.config if origin.generation_config is None else origin.generation_config
    kept = origin.generation_config or {name: file.get(name, loaded[name]) for name in loaded}
    changes = {n: current.get(n) for n in loaded | current if current.get(n) != loaded.get(n)}
    # With this mark, transformers 4 may rebuild the settings from the model's config.
    return {name: value for name, value in kept.items() if name != "_from_model_config"} | changes
