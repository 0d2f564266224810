"""Flax NNX models built on the operators. They need the `nn` extra."""

from jax_ops.nn._generation.blocks import BlockDiffusionOutput
from jax_ops.nn._generation.generate import generate
from jax_ops.nn._generation.protocol import GenerativeModel
from jax_ops.nn._generation.stream import stream
from jax_ops.nn._layers.attention import AttentionOptions
from jax_ops.nn._layers.cache import DecoderCache
from jax_ops.nn._layers.lora import add_lora, merge_lora
from jax_ops.nn._layers.match_attention import MatchAttention
from jax_ops.nn._layers.options import DecoderConfig, DecoderPositions
from jax_ops.nn._layers.pyramid import PyramidCell, PyramidState
from jax_ops.nn._layers.stacks import DecoderStack
from jax_ops.nn._layers.transformer import DecoderLayer
from jax_ops.nn._models.adapters import load_adapter, save_adapter
from jax_ops.nn._models.block_diffusion.config import BlockDiffusionConfig
from jax_ops.nn._models.block_diffusion.model import BlockDiffusionModel, BlockDiffusionState
from jax_ops.nn._models.pretrained import load_pretrained
from jax_ops.nn._models.saving import save_pretrained
from jax_ops.nn._transcription.transcribe import transcribe

__all__ = [
    "AttentionOptions",
    "BlockDiffusionConfig",
    "BlockDiffusionModel",
    "BlockDiffusionOutput",
    "BlockDiffusionState",
    "DecoderCache",
    "DecoderConfig",
    "DecoderLayer",
    "DecoderPositions",
    "DecoderStack",
    "GenerativeModel",
    "MatchAttention",
    "PyramidCell",
    "PyramidState",
    "add_lora",
    "generate",
    "load_adapter",
    "load_pretrained",
    "merge_lora",
    "save_adapter",
    "save_pretrained",
    "stream",
    "transcribe",
]
