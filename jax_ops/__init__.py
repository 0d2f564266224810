"""CUDA operators for JAX that compose under jit, vmap, grad and sharding."""

import importlib
from types import ModuleType

from jax_ops import block_diffusion, pyramid
from jax_ops._explain import explain
from jax_ops._kv_cache import KVCache, cached_attention
from jax_ops._linalg import accelerate, eigh, eigvalsh, matrix_function, polar, qr, svd, tree_eigh
from jax_ops._match_attention import match_attention

__all__ = [
    "KVCache",
    "accelerate",
    "block_diffusion",
    "cached_attention",
    "eigh",
    "eigvalsh",
    "explain",
    "match_attention",
    "matrix_function",
    "polar",
    "pyramid",
    "qr",
    "svd",
    "tree_eigh",
]


def __getattr__(name: str) -> ModuleType:
    """These two need extras, so they are imported on first use."""
    if name in ("nn", "optim"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
