"""The feed-forward network, plain or gated."""

import functools
from collections.abc import Callable

import jax
from flax import nnx
from jax import Array

from jax_ops.nn._layers.dropout import dropout
from jax_ops.nn._layers.projection import Projection

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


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
    activate = ACTIVATIONS[activation]
    hidden = activate(up(x)) if gate is None else activate(gate(x)) * up(x)
    return down(dropout(hidden, hidden_dropout, rngs))
