"""CUDA operators for JAX that compose under jit, vmap, grad and sharding."""

from jax_ops import block_diffusion, pyramid
from jax_ops._kv_cache import KVCache, cached_attention
from jax_ops._linalg import eigh, eigvalsh, matrix_function
from jax_ops._match_attention import match_attention

__all__ = [
    "KVCache",
    "block_diffusion",
    "cached_attention",
    "eigh",
    "eigvalsh",
    "match_attention",
    "matrix_function",
    "pyramid",
]
