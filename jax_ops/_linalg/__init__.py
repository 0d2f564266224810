"""The symmetric eigendecomposition, and functions of a matrix computed through it."""

from jax_ops._linalg.acceleration import accelerate
from jax_ops._linalg.api import eigh, eigvalsh, matrix_function
from jax_ops._linalg.tree import tree_eigh

__all__ = ["accelerate", "eigh", "eigvalsh", "matrix_function", "tree_eigh"]
