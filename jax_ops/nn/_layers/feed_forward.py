"""The feed-forward network, plain or gated."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_ops.nn._layers.dropout import dropout
from jax_ops.nn._layers.projection import Projection


def _gelu(x: Array) -> Array:
    """By erf, as in PyTorch. XLA's erfc, which `jax.nn.gelu` uses, is several times the work."""
    wide = x.astype(jnp.float32)
    return (wide / 2 * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": _gelu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


# Training then keeps the inputs alone. These are a layer's widest arrays.
@functools.partial(jax.checkpoint, static_argnums=0)
def _activate(name: str, up: Array, gate: Array | None) -> Array:
    return ACTIVATIONS[name](up) if gate is None else ACTIVATIONS[name](gate) * up


def feed_forward(
    x: Array,
    *,
    up: Projection,
    gate: Projection | None,
    down: Projection,
    activation: str,
    hidden_dropout: float = 0.0,
    rngs: nnx.Rngs | None = None,
) -> Array:
    """A function, because the modules that own these projections name them differently."""
    hidden = _activate(activation, up(x), None if gate is None else gate(x))
    return down(dropout(hidden, hidden_dropout, rngs))
