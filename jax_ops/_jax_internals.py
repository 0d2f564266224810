"""The private names of JAX that `accelerate` needs. Look here first if a new JAX breaks it."""

import importlib
from typing import Any

import jax


def _private(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"jax_ops.accelerate needs {module}.{name}, which JAX {jax.__version__} lacks. "
            "Upgrade jax_ops, or call its functions directly"
        ) from error


def lowerings(platform: str) -> dict[Any, Any]:
    """The platform's rules, by primitive. JAX has a public way to set one, but none to read it."""
    return _private("jax._src.interpreters.mlir", "_platform_specific_lowerings")[platform]


def general_lowerings() -> dict[Any, Any]:
    """The rules for platforms that have none of their own."""
    return _private("jax._src.interpreters.mlir", "_lowerings")


def lowered_afresh() -> set[Any]:
    """The primitives whose equal calls do not share a lowering."""
    return _private("jax._src.interpreters.mlir", "_uncacheable_primitives")


def lowered_with_devices() -> set[Any]:
    """The primitives whose rules are told the devices, without which they cannot split a batch."""
    return _private("jax._src.dispatch", "prim_requires_devices_during_lowering")
