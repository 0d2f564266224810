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
from jax_ops.nn._models.block_diffusion.clover import HISTORY_DECAY
from jax_ops.nn._models.block_diffusion.model import BlockDiffusionModel
from jax_ops.nn._models.language_model import LanguageModel
from jax_ops.nn._models.origin import checksums_of, origin_of

type Pretrained = LanguageModel | BlockDiffusionModel


def save_adapter(model: Pretrained, folder: str | os.PathLike[str]) -> None:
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
    architecture = ARCHITECTURES.get(origin.config["model_type"])
    config = {
        "task_type": None if architecture is None else architecture.task_type,
        "inference_mode": True,
        **origin.adapter_config,
        "base_model_name_or_path": origin.address if has_base else None,
        "revision": origin.revision if has_base else None,
    }
    if isinstance(model, BlockDiffusionModel):
        # PEFT warns of keys that it does not know, so this is written only where it says something.
        config.pop(HISTORY_DECAY, None)
        if model.config.history_decay or origin.config.get(HISTORY_DECAY):
            config[HISTORY_DECAY] = model.config.history_decay
    with replacing(Path(folder).expanduser(), [ADAPTER_CONFIG, ADAPTER_WEIGHTS]) as draft:
        write_adapter(draft, modules, config)


def load_adapter(model: Pretrained, name_or_folder: str | os.PathLike[str]) -> None:
    """Adds a PEFT LoRA adapter to a model from `load_pretrained`, in place, as `add_lora` would.

    Args:
      model: Unchanged if the adapter is refused.
      name_or_folder: A folder, or else an adapter's name on the Hugging Face Hub.
    """
    origin_of(model)
    adapter = Adapter(Source(name_or_folder))
    trained = adapter.config.get(HISTORY_DECAY)
    if isinstance(model, BlockDiffusionModel) and trained not in (None, model.config.history_decay):
        raise ValueError(
            f"{adapter.config_path} was trained with history_decay={trained}; load its base so"
        )
    attach(model, adapter)


def attach(model: Pretrained, adapter: Adapter) -> None:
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


def _modules(model: Pretrained) -> dict[str, Projection]:
    """Every projection but the head, under the checkpoint's name for it."""
    names = model._checkpoint_names()
    return {
        stored_as(names, (*path, "kernel")).name.removesuffix(".weight"): projection
        for path, projection in projections_of(model).items()
        if path != ("head",)
    }
