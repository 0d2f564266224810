"""The symmetric eigendecomposition, and functions of a matrix computed through it."""

from jax_ops._linalg.api import eigh, eigvalsh, matrix_function

__all__ = ["eigh", "eigvalsh", "matrix_function"]
