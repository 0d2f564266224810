"""A linear map, with or without a low-rank adapter."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike


def precision_for(dtype: DTypeLike) -> jax.lax.Precision | None:
    """A GPU's default for float32 is TF32, which changes generated tokens."""
    return jax.lax.Precision.HIGHEST if jnp.dtype(dtype) == jnp.float32 else None


class Projection(nnx.Module):
    """`x @ kernel + bias`, plus `lora_scale * x @ lora_a @ lora_b` while it has an adapter."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        use_bias: bool,
        dtype: DTypeLike,
        param_dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.dtype = jnp.dtype(dtype)
        kernel = jax.random.normal(rngs.params(), (inputs, outputs)) * inputs**-0.5
        self.kernel = nnx.Param(kernel.astype(param_dtype))
        self.bias: nnx.Param | None = nnx.data(
            nnx.Param(jnp.zeros(outputs, param_dtype)) if use_bias else None
        )
        self.lora_a: nnx.LoRAParam | None = nnx.data(None)
        self.lora_b: nnx.LoRAParam | None = nnx.data(None)
        self.lora_scale = 0.0

    def __call__(self, x: Array) -> Array:
        def times(x: Array, weight: nnx.Param) -> Array:
            return jnp.dot(x, weight[...].astype(self.dtype), precision=precision_for(self.dtype))

        x = x.astype(self.dtype)
        y = times(x, self.kernel)
        if self.bias is not None:
            y += self.bias[...].astype(self.dtype)
        if self.lora_a is not None and self.lora_b is not None:
            y += self.lora_scale * times(times(x, self.lora_a), self.lora_b)
        return y

    def add_adapter(self, rank: int, scale: float, rngs: nnx.Rngs) -> None:
        # Float32 whatever the kernel is: an optimizer's small steps vanish in half precision.
        inputs, outputs = self.kernel.shape
        bound = inputs**-0.5
        a = jax.random.uniform(rngs.params(), (inputs, rank), jnp.float32, -bound, bound)
        self.lora_a = nnx.LoRAParam(a)
        self.lora_b = nnx.LoRAParam(jnp.zeros((rank, outputs), jnp.float32))
        self.lora_scale = scale

    def merge_adapter(self) -> None:
        if self.lora_a is None or self.lora_b is None:
            return
        update = jnp.dot(self.lora_a[...], self.lora_b[...], precision="highest")
        self.kernel[...] = (self.kernel[...] + self.lora_scale * update).astype(self.kernel.dtype)
        self.lora_a = self.lora_b = nnx.data(None)
        self.lora_scale = 0.0


def remove_biases(module: nnx.Module) -> None:
    """Those of every projection in `module`."""
    for _, node in list(nnx.iter_graph(module)):
        if isinstance(node, Projection):
            node.bias = nnx.data(None)
