"""The model's sizes."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_ops._primitive import Implementation
from jax_ops.nn._checks import check_implementation, check_indices, check_integer


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockDiffusionConfig:
    """The sizes of a `BlockDiffusionModel`.

    Attributes:
        vocab_size: The number of ids, the mask's included.
        mask_id: The id of a token that is not fixed yet.
        width: D, the width of the residual stream.
        layers: The number of layers.
        attention_layers: The layers that mix by attention. The others use a Gated DeltaNet.
        key_heads: nk, with `key_width` dk.
        value_heads: nv, a multiple of nk, with `value_width` dv.
        taps: K, the length of the causal convolution.
        attention_heads: The number of query heads, a multiple of `kv_heads`.
        head_width: The width of an attention head, which rotary positions turn in full.
        rope_base: The base of the rotary wavelengths.
        experts: E, of which a row takes `top_k`.
        expert_width: I, the hidden width of an expert.
        shared_width: The hidden width of the shared expert.
        eps: The epsilon of every RMSNorm.
        dtype: Of the activations and the matrices: float32 or bfloat16.
        implementation: That of every operator that the model and its `generate` call.
    """

    vocab_size: int
    mask_id: int
    width: int
    layers: int
    attention_layers: Sequence[int] = ()
    key_heads: int = 16
    key_width: int = 128
    value_heads: int = 32
    value_width: int = 128
    taps: int = 4
    attention_heads: int = 16
    kv_heads: int = 2
    head_width: int = 256
    rope_base: float = 1e7
    experts: int = 256
    top_k: int = 8
    expert_width: int = 512
    shared_width: int = 512
    eps: float = 1e-6
    dtype: DTypeLike = jnp.float32
    implementation: Implementation = None

    def __post_init__(self) -> None:
        where = "BlockDiffusionConfig"
        for field in dataclasses.fields(self):
            if field.type is int and field.name != "mask_id":
                check_integer(f"{where}: {field.name}", getattr(self, field.name), 1)
        check_indices(f"{where}: mask_id", [self.mask_id], self.vocab_size)
        check_implementation(f"{where}: implementation", self.implementation)
        attending = check_indices(f"{where}: attention_layers", self.attention_layers, self.layers)
        object.__setattr__(self, "attention_layers", attending)
        object.__setattr__(self, "dtype", jnp.dtype(self.dtype))
        for name, holds, expected in [
            ("value_heads", self.value_heads % self.key_heads == 0, "a multiple of key_heads"),
            (
                "attention_heads",
                self.attention_heads % self.kv_heads == 0,
                "a multiple of kv_heads",
            ),
            ("head_width", self.head_width % 2 == 0, "an even number"),
            ("top_k", self.top_k <= self.experts, f"at most the {self.experts} experts"),
            ("rope_base", 0 < self.rope_base < math.inf, "a positive number"),
            ("eps", 0 < self.eps < math.inf, "a positive number"),
            ("dtype", self.dtype in (jnp.float32, jnp.bfloat16), "float32 or bfloat16"),
        ]:
            if not holds:
                raise ValueError(f"{where}: {name} is {getattr(self, name)}, expected {expected}")
