"""Builds a model and fills it from a checkpoint."""

import os
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_ops._primitive import Implementation
from jax_ops.nn._checkpoints.files import Checkpoint
from jax_ops.nn._models.bart import Bart
from jax_ops.nn._models.config import Running
from jax_ops.nn._models.language_model import LanguageModel
from jax_ops.nn._models.llama import Llama
from jax_ops.nn._models.t5 import T5
from jax_ops.nn._models.whisper import Whisper

ARCHITECTURES: dict[str, Callable[..., LanguageModel]] = {
    "bart": Bart,
    "llama": Llama,
    "t5": T5,
    "whisper": Whisper,
}


def load_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike = jnp.float32,
    param_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> Any:
    """Loads a T5, Flan-T5, BART, Whisper or Llama checkpoint from transformers' safetensors.

    Args:
      name_or_folder: A folder, or else a model's name on the Hugging Face Hub.
      dtype: Of activations and caches: float32, bfloat16 or float16.
      param_dtype: Of the weights. By default `dtype`.
      implementation: That of every attention in the model, as in `cached_attention`.

    Returns:
      A module called as `model(inputs, decoder_input_ids, attention_mask=None)` for logits,
      or for Llama as `model(inputs, attention_mask=None)`.
    """
    checkpoint = Checkpoint(name_or_folder)
    param_dtype = dtype if param_dtype is None else param_dtype
    running = Running(dtype=dtype, param_dtype=param_dtype, implementation=implementation)
    model = _abstract_model(checkpoint, running)
    checkpoint.open()
    model._read(checkpoint)
    return model


def _abstract_model(checkpoint: Checkpoint, running: Running) -> LanguageModel:
    kind = checkpoint.config.get("model_type")
    if kind not in ARCHITECTURES:
        raise ValueError(
            f"{checkpoint.name} has the architecture {kind!r}; supported are "
            f"{', '.join(ARCHITECTURES)}"
        )
    try:
        return nnx.eval_shape(
            lambda: ARCHITECTURES[kind](checkpoint.config, rngs=nnx.Rngs(0), **running)
        )
    except KeyError as error:
        raise ValueError(f"the config of {checkpoint.name} lacks {error}") from None
