"""Matrices in a batch leave each other alone, and a batch of any size is solved."""

import jax
import numpy as np
import pytest

import jax_ops
from benchmarks.linalg import families
from jax_ops._linalg.kernels import solvers_for
from tests.checks import assert_same_bits
from tests.linalg.limits import assert_accurate, assert_same_spectra
from tests.linalg.routes import every_dtype, kernel_sizes, on_gpu

every_solver = pytest.mark.parametrize(
    ("n", "implementation"),
    [(1, None), (3, None), (8, None), (12, "xla")]
    + [on_gpu(n, "cuda") for n in (13, 32, 50, 70, 200, 512, 1100)],
)


def solve(a, implementation):
    """Both results of eigh, and that of eigvalsh."""
    w, v = jax_ops.eigh(a, implementation=implementation)
    return jax.device_get((w, v, jax_ops.eigvalsh(a, implementation=implementation)))


@every_solver
@every_dtype
def test_a_matrix_that_is_not_finite_gives_nan_for_itself_alone(n, implementation, dtype):
    a = families.sample("dense", 12, n, dtype)
    spoiled = a.copy()
    spoiled[1, 0, 0] = np.nan
    spoiled[3, -1, 0] = complex(0, np.inf) if n > 1 and "complex" in dtype else np.inf
    spoiled[5, 0, -1] = np.nan
    spoiled[7, -1, -1] = -np.inf
    spoiled[9] = np.nan
    spoiled[11, -1, 0], spoiled[11, 0, -1] = np.inf, -np.inf
    for got, clean in zip(solve(spoiled, implementation), solve(a, implementation), strict=True):
        assert np.isnan(got[1::2]).all()
        assert np.isfinite(got[::2]).all()
        assert_same_bits(got[::2], clean[::2])


@every_solver
@every_dtype
def test_a_result_does_not_depend_on_its_neighbours(n, implementation, dtype):
    a = families.sample("mixed", 12, n, dtype)
    among_others = a.copy()
    among_others[1::2] = families.sample("mixed", 6, n, dtype, seed=1)
    for x, y in zip(solve(a, implementation), solve(among_others, implementation), strict=True):
        assert_same_bits(x[::2], y[::2])


def assert_long_batch_is_solved(batch, n, dtype, implementation):
    # Repeating a few matrices is quick, and the scales still tell every one apart.
    a = families.sample("dense", 7, n, dtype)[np.arange(batch) % 7]
    a *= np.linspace(1, 2, batch, dtype=np.float32)[:, None, None]
    w, v, values_alone = solve(jax.device_put(a), implementation)
    assert_accurate(a, w, v)
    assert_same_spectra(values_alone, w)


@kernel_sizes(3, 8, 9, 33)
def test_batch_above_65535(dtype, n, implementation):
    assert_long_batch_is_solved(66_001, n, dtype, implementation)


@pytest.mark.gpu
def test_batch_above_65535_in_float32s_staged_solver():
    assert_long_batch_is_solved(66_001, 65, np.float32, "cuda")


@pytest.mark.gpu
@every_dtype
def test_batch_larger_than_the_workspace_holds(dtype):
    n, workspace = 300, solvers_for(dtype).eigh_workspace_bytes
    full = next(b for b in range(1, 2**16) if workspace(b, n, n) == workspace(2**30, n, n))
    assert_long_batch_is_solved(full + 37, n, dtype, "cuda")


@kernel_sizes(3, 20, 70, 300, 512, 1100)
def test_a_single_matrix(dtype, n, implementation):
    a = families.sample("dense", 1, n, dtype)
    w, v, values_alone = (x[None] for x in solve(a[0], implementation))
    assert_accurate(a, w, v)
    assert_same_spectra(values_alone, w)
