"""Reads the parts of a transformers `config.json` that several architectures share."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from jax.typing import DTypeLike

from jax_ops._primitive import Implementation
from jax_ops.nn._layers.feed_forward import ACTIVATIONS

type Config = Mapping[str, Any]

_ACTIVATION_ALIASES = {
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "swish": "silu",
}


class Running(TypedDict):
    """The fields of a `DecoderConfig` that the user chooses, rather than the checkpoint."""

    dtype: DTypeLike
    param_dtype: DTypeLike
    implementation: NotRequired[Implementation]


def activation_named(name: str) -> str:
    """Our name for an activation in a transformers config."""
    if (ours := _ACTIVATION_ALIASES.get(name, name)) not in ACTIVATIONS:
        known = ", ".join(sorted([*ACTIVATIONS, *_ACTIVATION_ALIASES]))
        raise ValueError(f"the checkpoint's activation is {name!r}; supported are {known}")
    return ours
