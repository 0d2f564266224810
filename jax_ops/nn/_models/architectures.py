"""The models that write a token at a time, by their checkpoints' `model_type`."""

from collections.abc import Callable
from typing import NamedTuple

from flax import nnx

from jax_ops.nn._models.bart import Bart
from jax_ops.nn._models.block_diffusion.clover import CLOVER
from jax_ops.nn._models.config import Config, Running, naming_missing_keys
from jax_ops.nn._models.language_model import LanguageModel
from jax_ops.nn._models.llama import Llama
from jax_ops.nn._models.t5 import T5
from jax_ops.nn._models.whisper import Whisper


class Architecture(NamedTuple):
    """Our class, and what transformers and PEFT know of it.

    Attributes:
      class_name: That of transformers' model.
      task_type: PEFT's. It has none that takes audio.
      unties_inputs: Whether `tie_word_embeddings=False` gives each stack a table of its own.
    """

    build: Callable[..., LanguageModel]
    class_name: str
    task_type: str | None
    unties_inputs: bool = False


ARCHITECTURES = {
    "bart": Architecture(Bart, "BartForConditionalGeneration", "SEQ_2_SEQ_LM", unties_inputs=True),
    "llama": Architecture(Llama, "LlamaForCausalLM", "CAUSAL_LM"),
    "t5": Architecture(T5, "T5ForConditionalGeneration", "SEQ_2_SEQ_LM"),
    "whisper": Architecture(Whisper, "WhisperForConditionalGeneration", None),
}


def abstract_model(name: str, config: Config, running: Running) -> LanguageModel:
    """The model of the checkpoint `name`, whose parameters have only shapes."""
    kind = config.get("model_type")
    if kind not in ARCHITECTURES:
        known = ", ".join([*ARCHITECTURES, CLOVER])
        raise ValueError(f"{name} has the architecture {kind!r}; supported are {known}")
    with naming_missing_keys(name):
        return nnx.eval_shape(
            lambda: ARCHITECTURES[kind].build(config, rngs=nnx.Rngs(0), **running)
        )
