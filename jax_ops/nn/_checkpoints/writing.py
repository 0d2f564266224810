"""Writes configs and tensors as transformers and PEFT do."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jax_ops.nn._checkpoints.files import INDEX, WEIGHTS
from jax_ops.nn._checkpoints.names import FUSED_AXIS, Layout, Names, stored_as

# The host holds one shard at a time.
SHARD_BYTES = 2 * 10**9


class Weight(NamedTuple):
    """One tensor of a file, which two parameters may share."""

    values: tuple[Array, ...]
    layout: Layout

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.values)


class Contents(NamedTuple):
    """All that a checkpoint holds."""

    config: Mapping[str, Any]
    generation_config: Mapping[str, Any] | None
    weights: Mapping[str, Weight]


def with_dtype(config: Mapping[str, Any], dtype: np.dtype) -> dict[str, Any]:
    keys = ("dtype", "torch_dtype") if "torch_dtype" in config else ("dtype",)
    return {**config, **dict.fromkeys(keys, dtype.name)}


def weights_of(names: Names, values: Mapping[tuple[Any, ...], Array]) -> dict[str, Weight]:
    """The parameters at these paths, under the names that a checkpoint gives them."""
    entries = [(stored_as(names, path), value) for path, value in values.items()]
    weights: dict[str, Weight] = {}
    for stored, value in sorted(entries, key=lambda entry: entry[0].half or 0):
        earlier = weights[stored.name].values if stored.half else ()
        weights[stored.name] = Weight((*earlier, value), stored.layout)
    return weights


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")


def write_tensors(path: Path, weights: Mapping[str, Weight]) -> None:
    tensors = {name: _on_host(name, weight) for name, weight in weights.items()}
    # safetensors may write through a private temporary file, whose mode the result would keep.
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    path.chmod(usual_mode)


def write_shards(folder: Path, weights: Mapping[str, Weight]) -> None:
    """One file if the weights fit it, and otherwise several with their index."""
    shards: list[dict[str, Weight]] = []
    room = 0
    for name, weight in weights.items():
        if weight.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = weight
        room -= weight.nbytes
    if len(shards) == 1:
        write_tensors(folder / WEIGHTS, weights)
        return
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_tensors(folder / file, shard)
        files |= dict.fromkeys(shard, file)
    size = sum(weight.nbytes for weight in weights.values())
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": files})


def _on_host(name: str, weight: Weight) -> np.ndarray:
    first, *others = (weight.layout.to_file(_fetched(name, value)) for value in weight.values)
    # safetensors takes the bytes as they lie, whatever the strides.
    return np.ascontiguousarray(np.concatenate([first, *others], FUSED_AXIS) if others else first)


def _fetched(name: str, value: Array) -> np.ndarray:
    if isinstance(value, Array):
        if not (value.is_fully_addressable or value.is_fully_replicated):
            raise ValueError(f"{name} is split over several processes; gather it before saving")
        # An array keeps its host copy for life, so fetch a short-lived one.
        value = jnp.copy(value) if value.is_fully_addressable else value.addressable_data(0)
    return np.asarray(value)
