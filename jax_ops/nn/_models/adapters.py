"""Saves and loads a pretrained model's LoRA adapters, in PEFT's format."""

import dataclasses
import os
import warnings
from pathlib import Path

import jax.numpy as jnp

from jax_ops.nn._checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from jax_ops.nn._checkpoints.names import stored_as
from jax_ops.nn._checkpoints.peft import Adapter, write_adapter
from jax_ops.nn._checkpoints.replacing import replacing
from jax_ops.nn._layers.lora import projections_of
from jax_ops.nn._layers.projection import Projection
from jax_ops.nn._models.architectures import ARCHITECTURES
from jax_ops.nn._models.language_model import LanguageModel
from jax_ops.nn._models.origin import checksums_of, origin_of


def save_adapter(model: LanguageModel, folder: str | os.PathLike[str]) -> None:
    """Writes the adapters of a model from `load_pretrained`, with their scales, as PEFT does.

    They replace an earlier adapter in `folder`, which stays whole if saving fails. The files name
    the checkpoint that the model came from as their base, unless its weights have changed since.
    """
    origin, modules = origin_of(model), _modules(model)
    if all(projection.lora_a is None for projection in modules.values()):
        raise ValueError("model has no adapter; call add_lora, or save it with save_pretrained")
    has_base = bool(origin.checksums) and checksums_of(model) == origin.checksums
    if not has_base:
        warnings.warn(
            f"the model's weights are no longer those of {origin.address}, so the adapter names no "
            "base model. Keep its base too, with save_pretrained",
            stacklevel=2,
        )
    config = {
        "task_type": ARCHITECTURES[origin.config["model_type"]].task_type,
        "inference_mode": True,
        **origin.adapter_config,
        "base_model_name_or_path": origin.address if has_base else None,
        "revision": origin.revision if has_base else None,
    }
    with replacing(Path(folder).expanduser(), [ADAPTER_CONFIG, ADAPTER_WEIGHTS]) as draft:
        write_adapter(draft, modules, config)


def load_adapter(model: LanguageModel, name_or_folder: str | os.PathLike[str]) -> None:
    """Adds a PEFT LoRA adapter to a model from `load_pretrained`, in place, as `add_lora` would.

    Args:
      model: Unchanged if the adapter is refused.
      name_or_folder: A folder, or else an adapter's name on the Hugging Face Hub.
    """
    origin_of(model)
    attach(model, Adapter(Source(name_or_folder)))


def attach(model: LanguageModel, adapter: Adapter) -> None:
    modules = _modules(model)
    factors = adapter.factors(modules)
    for module in factors:
        if modules[module].lora_a is not None:
            raise ValueError(
                f"{module} already has an adapter; load into a model without one, or call "
                "merge_lora first"
            )
    for module, (a, b, scale, is_rank_stabilized) in factors.items():
        halves = jnp.asarray(a, jnp.float32), jnp.asarray(b, jnp.float32)
        modules[module].set_adapter(*halves, scale, is_rank_stabilized)
    model._origin = dataclasses.replace(origin_of(model), adapter_config=adapter.config)


def _modules(model: LanguageModel) -> dict[str, Projection]:
    """Every projection, under transformers' name for it."""
    names = model._checkpoint_names()
    return {
        stored_as(names, (*path, "kernel")).name.removesuffix(".weight"): projection
        for path, projection in projections_of(model).items()
    }
