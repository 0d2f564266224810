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

# The host holds one shard at a time.
SHARD_BYTES = 2 * 10**9


class Weight(NamedTuple):
    value: Array
    is_transposed: bool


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
        if weight.value.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = weight
        room -= weight.value.nbytes
    if len(shards) == 1:
        write_tensors(folder / WEIGHTS, weights)
        return
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_tensors(folder / file, shard)
        files |= dict.fromkeys(shard, file)
    size = sum(weight.value.nbytes for weight in weights.values())
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": files})


def _on_host(name: str, weight: Weight) -> np.ndarray:
    value = weight.value
    if isinstance(value, Array):
        if not (value.is_fully_addressable or value.is_fully_replicated):
            raise ValueError(f"{name} is split over several processes; gather it before saving")
        # An array keeps its host copy for life, so fetch a short-lived one.
        value = jnp.copy(value) if value.is_fully_addressable else value.addressable_data(0)
    tensor = np.asarray(value)
    # safetensors takes the bytes as they lie, whatever the strides.
    return np.ascontiguousarray(tensor.T if weight.is_transposed else tensor)
