"""Every family of matrices meets the accuracy limits, on both sides of each kernel's sizes."""

import jax
import numpy as np
import pytest

import jax_ops
from benchmarks.linalg import families
from jax_ops._linalg.kernels import solvers_for
from tests.linalg.limits import assert_accurate, assert_same_spectra
from tests.linalg.routes import every_dtype, kernel_sizes

TINY = range(1, 9)
SMALL = (9, 15, 16, 17, 31, 32)
LARGER = (33, 48, 49, 64, 65, 97, 127, 128, 129, 176, 255, 256, 257, 352, 511, 512, 513, 1024, 1025)
HARDEST = ["dense", "graded 12", "clustered", "one large", "glued wilkinson"]


def assert_solved(a, names, implementation):
    on_device = jax.device_put(a)
    w, v = jax.device_get(jax_ops.eigh(on_device, implementation=implementation))
    assert (w.dtype, v.dtype) == (a.real.dtype, a.dtype)
    assert_accurate(a, w, v, names)
    assert_same_spectra(jax_ops.eigvalsh(on_device, implementation=implementation), w, names)


def assert_every_family_is_solved(n, dtype, implementation, mixed=2000):
    """One batch holds a matrix of each family, then as many mixed ones as are cheap to make."""
    names = families.names(dtype)
    a = families.one_of_each(names, n, dtype)
    if extra := min(mixed, 2**22 // n**2):
        a = np.concatenate([a, families.sample("mixed", extra, n, dtype, seed=1)])
    assert_solved(a, names, implementation)


@kernel_sizes(*TINY, *SMALL, *LARGER)
def test_every_family(dtype, n, implementation):
    assert_every_family_is_solved(n, dtype, implementation)


@kernel_sizes(5, *SMALL)
def test_every_family_in_a_batch_small_enough_for_a_block_each(dtype, n, implementation):
    assert_every_family_is_solved(n, dtype, implementation, mixed=200)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "n"),
    [("float32", 2048), ("float32", 4096), ("float32", 4097)]
    + [(dtype, n) for dtype in ("float64", "complex64", "complex128") for n in (2048, 2049)],
)
def test_every_family_on_both_sides_of_the_largest_size_for_dealt_tiles(dtype, n):
    """Scaling is exact and the same at any size, so the families take its three values in turn."""
    names = families.names(dtype)
    third = len(names) // 3
    names = [names[k + third * ((k + n) % 3)] for k in range(third)]
    assert_solved(families.one_of_each(names, n, dtype), names, "cuda")


@pytest.mark.gpu
@every_dtype
def test_hard_families_too_large_for_the_chip(dtype):
    assert_solved(families.one_of_each(HARDEST, 4609, dtype), HARDEST, "cuda")


@pytest.mark.gpu
@pytest.mark.slow
@every_dtype
def test_the_largest_size(dtype):
    assert_solved(families.sample("dense", 1, solvers_for(dtype).limit, dtype), (), "cuda")


@kernel_sizes(3, 8, 16, 20, 64, 70, 300)
def test_entries_near_the_ends_of_the_range(dtype, n, implementation):
    dense = families.sample("dense", 2, n, np.promote_types(dtype, np.float64))
    dense /= np.linalg.norm(dense, 2, axis=(-2, -1), keepdims=True)
    # The smaller scale keeps rounding errors above the subnormals, which devices may flush.
    scales = [3e38, 1e-28] if np.finfo(dtype).bits == 32 else [1e308, 1e-288]
    assert_solved((dense * np.array(scales)[:, None, None]).astype(dtype), (), implementation)


@kernel_sizes(4, 20, 70)
def test_a_row_of_any_smallness(dtype, n, implementation):
    """Somewhere along the way its pivot, and then all of it, becomes negligible."""
    a = families.sample("dense", 1000, n, dtype)
    scales = np.geomspace(1, np.finfo(dtype).tiny ** 0.6, len(a))[:, None]
    a[:, -1] *= scales
    a[:, :-1, -1] *= scales
    assert_solved(a, (), implementation)


@kernel_sizes(2, 3, dtypes=["complex64", "complex128"])
def test_the_lead_of_a_tied_peak_stays_within_the_limits(rng, dtype, n, implementation):
    upper = np.triu(np.exp(2j * np.pi * rng.random((20_000, n, n))), 1)
    a = upper + upper.conj().mT + rng.standard_normal((20_000, 1, 1)) * np.eye(n)
    assert_solved(a.astype(dtype), (), implementation)


@kernel_sizes(1, 3, 8, 16, 20, 64, 70, 300, 1100)
def test_diagonal_matrices_are_exact(rng, dtype, n, implementation):
    spread = rng.choice([-1, 1], n) * 2 ** rng.uniform(-99, 0, n)
    spread[rng.integers(n)] = 1
    neighbours = 1 + rng.permutation(n) * np.finfo(dtype).eps
    with_ties = rng.integers(-2, 3, n)
    diagonals = np.array([spread, spread * 2.0**120, neighbours, with_ties], np.finfo(dtype).dtype)
    a = diagonals[:, None, :] * np.eye(n, dtype=dtype)

    w, v = jax.device_get(jax_ops.eigh(a, implementation=implementation))
    np.testing.assert_array_equal(w, np.sort(diagonals))
    rows = v.real.argmax(axis=-2)
    np.testing.assert_array_equal(v, np.eye(n)[rows].mT)
    assert (np.sort(rows) == np.arange(n)).all()
    np.testing.assert_array_equal(np.take_along_axis(diagonals, rows, axis=-1), w)
    np.testing.assert_array_equal(jax_ops.eigvalsh(a, implementation=implementation), w)
