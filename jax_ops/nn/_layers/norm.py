"""LayerNorm and RMSNorm."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike


class Norm(nnx.Module):
    """Works in float32. Flax's norms round their input to `dtype`, where T5's may overflow.

    With `rounds_weights`, the weights count only as precisely as `dtype` holds them, as in Flax.
    With `is_offset`, they are what is added to a scale of one.
    """

    def __init__(
        self,
        width: int,
        *,
        centered: bool,
        epsilon: float,
        dtype: DTypeLike,
        param_dtype: DTypeLike,
        rounds_weights: bool = False,
        is_offset: bool = False,
    ) -> None:
        self.epsilon, self.dtype, self.rounds_weights = epsilon, jnp.dtype(dtype), rounds_weights
        self.is_offset = is_offset
        self.scale = nnx.Param((jnp.zeros if is_offset else jnp.ones)(width, param_dtype))
        self.bias = nnx.Param(jnp.zeros(width, param_dtype)) if centered else None

    def __call__(self, x: Array) -> Array:
        def for_every_row(weight: nnx.Param) -> Array:
            value = weight[...].astype(self.dtype) if self.rounds_weights else weight[...]
            return jax.lax.broadcast_to_rank(value.astype(jnp.float32), x.ndim)

        x = x.astype(jnp.float32)
        if self.bias is not None:
            x -= x.mean(axis=-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.epsilon)
        scale = for_every_row(self.scale)
        x *= 1 + scale if self.is_offset else scale
        if self.bias is not None:
            x += for_every_row(self.bias)
        return x.astype(self.dtype)
