"""Sizes that reach each of eigh's solvers."""

import pytest

from benchmarks.linalg.rows import DTYPES


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def kernel_sizes(*sizes, dtypes=DTYPES):
    """Parametrises `dtype`, `n` and `implementation` so that a kernel runs, on a GPU if need be."""
    routes = [
        (dtype, n, None) if n <= (4 if "complex" in dtype else 8) else on_gpu(dtype, n, "cuda")
        for n in sizes
        for dtype in dtypes
    ]
    return pytest.mark.parametrize(("dtype", "n", "implementation"), routes)


every_dtype = pytest.mark.parametrize("dtype", DTYPES)

# A thread a matrix, a block a matrix, the staged solver, and the reference.
every_route = pytest.mark.parametrize(
    ("n", "implementation"), [(4, None), on_gpu(20, "cuda"), on_gpu(70, "cuda"), (12, "xla")]
)
