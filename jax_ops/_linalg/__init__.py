"""Dense factorizations, and functions of a matrix computed through them."""

from jax_ops._linalg._qr.api import qr
from jax_ops._linalg._svd.api import polar, svd
from jax_ops._linalg.acceleration import accelerate
from jax_ops._linalg.api import eigh, eigvalsh, matrix_function
from jax_ops._linalg.tree import tree_eigh

__all__ = ["accelerate", "eigh", "eigvalsh", "matrix_function", "polar", "qr", "svd", "tree_eigh"]
