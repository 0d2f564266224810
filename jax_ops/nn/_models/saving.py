"""Saves a model as transformers does."""

import os
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jax_ops.nn._checkpoints.files import (
    ADAPTER_FILES,
    CONFIG,
    GENERATION_CONFIG,
    WEIGHT_FILES,
    Source,
)
from jax_ops.nn._checkpoints.names import stored_as
from jax_ops.nn._checkpoints.replacing import replacing
from jax_ops.nn._checkpoints.writing import Weight, write_json, write_shards
from jax_ops.nn._generation.settings import checkpoint_settings
from jax_ops.nn._models.architectures import ARCHITECTURES, abstract_model
from jax_ops.nn._models.config import Running
from jax_ops.nn._models.language_model import LanguageModel
from jax_ops.nn._models.origin import Origin, origin_of

type _Params = dict[tuple[Any, ...], nnx.Variable]

_OPTIONAL_TABLES = ("head", "encoder_embedding")


def save_pretrained(model: LanguageModel, folder: str | os.PathLike[str]) -> None:
    """Writes a model from `load_pretrained`, which both it and transformers can then load.

    The weights keep their dtype, and the configs every key of the checkpoint's. They replace an
    earlier model in `folder`, which stays whole if saving fails. Other files there are kept.
    """
    origin, folder = origin_of(model), Path(folder).expanduser()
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
    _check_against_config(model, params, origin)
    weights = _weights(model, params, origin)
    with replacing(folder, [CONFIG, GENERATION_CONFIG, *WEIGHT_FILES]) as draft:
        write_json(draft / CONFIG, _config(origin, params))
        if (generation_config := _generation_config(model, origin)) is not None:
            write_json(draft / GENERATION_CONFIG, generation_config)
        write_shards(draft, weights)


def _check_against_config(model: LanguageModel, params: _Params, origin: Origin) -> None:
    """A model that was rebuilt by hand would be saved under a config that no longer fits it."""
    running = Running(dtype=jnp.float32, param_dtype=jnp.float32)
    described = abstract_model(origin.address, origin.config, running)
    expected = {path: x.shape for path, x in nnx.iter_graph(described) if isinstance(x, nnx.Param)}
    for table in _OPTIONAL_TABLES:
        if (table,) in params and table in model._checkpoint_names():
            expected[table,] = described.embedding.shape
    found = {path: param.shape for path, param in params.items()}
    for path in expected | found:
        if found.get(path) != expected.get(path):
            raise ValueError(
                f"{'.'.join(map(str, path))} is {found.get(path, 'absent')} in the model, but "
                f"{expected.get(path, 'absent')} by the config of {origin.address}"
            )


def _weights(model: LanguageModel, params: _Params, origin: Origin) -> dict[str, Weight]:
    names, weights = model._checkpoint_names(), {}
    for path, param in params.items():
        stored = stored_as(names, path)
        weights[stored.name] = Weight(param.get_value(), stored.is_transposed)
    if model._is_untied(origin.config):
        # Tables that loading tied for being equal, and that transformers would leave random.
        shared = stored_as(names, ("embedding",))
        inputs = (
            shared.read_from if ARCHITECTURES[origin.config["model_type"]].unties_inputs else ()
        )
        for name in (stored_as(names, ("head",)).name, *inputs):
            weights.setdefault(name, weights[shared.name])
    return weights


def _config(origin: Origin, params: _Params) -> dict[str, Any]:
    # transformers casts every weight to this, so it must hold them all.
    dtype = jnp.result_type(*{param.dtype for param in params.values()}).name
    architecture = ARCHITECTURES[origin.config["model_type"]]
    config = origin.config | {"architectures": [architecture.class_name], "dtype": dtype}
    return config | {"torch_dtype": dtype} if "torch_dtype" in config else config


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
