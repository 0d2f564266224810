"""QR's results, on the kernels and on the reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jax_ops
from benchmarks.linalg import plans, rectangular
from tests.checks import assert_close, assert_same_bits, lowered_for, widened
from tests.linalg import limits, matrices
from tests.linalg.differences import assert_follows_finite_differences
from tests.linalg.routes import every_dtype, on_gpu

# The reference, the solver in shared memory, and the one in panels.
every_route = pytest.mark.parametrize(
    ("scale", "implementation"), [(1, "xla"), on_gpu(1, "cuda"), on_gpu(30, "cuda")]
)
every_shape = pytest.mark.parametrize(("m", "n"), [(7, 4), (5, 5), (4, 7)])

# On both sides of where a matrix leaves shared memory in each dtype, of a panel's and a block's
# width, and of the rows that one block holds.
KERNEL_SHAPES = [(1, 1), (2, 1), (1, 5), (3, 3), (17, 16), (33, 33), (48, 48), (49, 49), (65, 64)]
KERNEL_SHAPES += [(192, 48), (193, 48), (96, 96), (128, 128), (129, 129), (150, 301), (512, 40)]
KERNEL_SHAPES += [(513, 40), (1024, 33), (1025, 33), (3, 700), (2100, 130), (40_000, 5)]


def assert_accurate_on_families(m, n, dtype, mode="reduced", names=None):
    names = names or rectangular.names(dtype)
    a = rectangular.one_of_each(names, m, n, dtype)
    q, r = jax.device_get(jax_ops.qr(a, mode, implementation="cuda"))
    by_lapack = [scipy.linalg.qr(x, mode="full" if mode == "complete" else "economic") for x in a]
    limits.assert_factors_accurate(a, (q, r), list(zip(*by_lapack, strict=True)), names)
    assert not np.tril(r, -1).any()
    assert not np.diagonal(r, axis1=1, axis2=2).imag.any()


@pytest.mark.gpu
@every_dtype
@pytest.mark.parametrize(("m", "n"), KERNEL_SHAPES)
def test_accuracy(dtype, m, n):
    names = rectangular.names(dtype)
    assert_accurate_on_families(m, n, dtype, names=names if m * n < 50_000 else names[:32])


@pytest.mark.gpu
@every_dtype
@pytest.mark.parametrize(("m", "n"), [(9, 2), (60, 7), (300, 140)])
def test_accuracy_of_a_complete_q(dtype, m, n):
    assert_accurate_on_families(m, n, dtype, "complete", rectangular.names(dtype)[:32])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "dtype"),
    [(2**20, 8, "float32"), (2048, 2048, "float32"), (1024, 1024, "complex128")],
)
def test_accuracy_when_large(m, n, dtype):
    assert_accurate_on_families(m, n, dtype, names=["gaussian", "ones", "scaled rows"])


@pytest.mark.gpu
@every_dtype
def test_a_panel_that_a_small_card_cannot_hold(dtype):
    with plans.within_limits_of("RTX 4060"):
        assert_accurate_on_families(30_001, 35, dtype, names=["gaussian", "duplicate columns"])


@every_route
@every_shape
@every_dtype
@pytest.mark.parametrize("mode", ["reduced", "complete", "r"])
def test_equals_lapack_with_its_signs(rng, scale, implementation, m, n, dtype, mode):
    a = np.stack(
        [matrices.with_singular_values(rng, scale * m, scale * n, dtype) for _ in range(3)]
    )
    found = jax_ops.qr(a, mode, implementation=implementation)
    assert jax.tree.structure(found) == jax.tree.structure(
        jax.eval_shape(lambda: jnp.linalg.qr(a, mode))
    )
    assert {str(x.dtype) for x in jax.tree.leaves(found)} == {dtype}
    assert_close(found, np.linalg.qr(widened(a), mode), matrices.tolerance(scale * 7, dtype))


@every_route
def test_each_column_is_as_accurate_as_its_own_size(rng, scale, implementation):
    a = matrices.gaussian(rng, (7 * scale, 6 * scale), np.float32)
    sizes = 2.0 ** rng.integers(-50, 50, 6 * scale).astype(np.float32)
    q, r = jax_ops.qr(a * sizes, implementation=implementation)
    assert_close(widened(q) @ widened(r) / sizes, a, 1e-5)


@every_route
def test_a_triangular_matrix_is_left_as_it_is(rng, scale, implementation):
    a = np.triu(rng.integers(-9, 9, (6 * scale, 6 * scale))).astype(np.float32)
    q, r = jax_ops.qr(a, implementation=implementation)
    np.testing.assert_array_equal(q, np.eye(len(a)))
    np.testing.assert_array_equal(r, a)


@every_route
@every_dtype
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_entry_spoils_all_of_its_matrix_and_no_other(rng, scale, implementation, dtype, bad):
    a = matrices.gaussian(rng, (5, 7 * scale, 5 * scale), dtype)
    spoiled = a.copy()
    spoiled[1::2, -1, -1] = bad
    clean, found = (
        jax.device_get(jax_ops.qr(x, implementation=implementation)) for x in (a, spoiled)
    )
    assert all(np.isnan(x[1::2]).all() for x in found)
    assert_same_bits([x[::2] for x in found], [x[::2] for x in clean])


@pytest.mark.gpu
def test_a_batch_beyond_the_workspace_is_solved_in_parts(rng):
    few = matrices.gaussian(rng, (7, 300, 300), np.float32)
    order = np.arange(2500) % 7
    r = jax.jit(lambda x: jax_ops.qr(x[order], "r", implementation="cuda"))(few)
    assert_close(r[-7:], np.linalg.qr(widened(few), "r")[order[-7:]], 1e-3)


@pytest.mark.cuda_build
def test_workspace_is_bounded():
    def workspace(batch):
        text = lowered_for("cuda", jax_ops.qr, jax.ShapeDtypeStruct((batch, 300, 200), np.float32))
        return int(text.split("xui8>")[0].rpartition("<")[2])

    assert workspace(1) < workspace(10**4) == workspace(10**6) <= 1.5 * 2**30


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (0, 4, 3), (2, 0, 3)])
@pytest.mark.parametrize("mode", ["reduced", "complete", "r"])
def test_empty_matrices(shape, mode):
    a = np.zeros(shape, np.float32)
    assert_same_bits(jax_ops.qr(a, mode), jnp.linalg.qr(a, mode))


@pytest.mark.parametrize("mode", ["raw", "full"])
def test_other_modes_of_jax(rng, mode):
    a = matrices.gaussian(rng, (2, 5, 3), np.float32)
    assert_close(jax_ops.qr(a, mode), jnp.linalg.qr(a, mode), 1e-5)


@pytest.mark.parametrize(("given", "result"), [(np.int32, np.float32), (jnp.bfloat16,) * 2])
def test_other_dtypes(given, result):
    q, r = jax_ops.qr(jnp.array([[3, 1], [4, 2]], given))
    assert q.dtype == r.dtype == result
    assert_close(r, np.array([[-5, -2.2], [0, 0.4]]), 1e-2)


@every_shape
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("mode", ["reduced", "complete", "r"])
def test_derivatives(rng, m, n, dtype, mode):
    a, direction = matrices.gaussian(rng, (2, m, n), dtype)
    assert_follows_finite_differences(
        rng, functools.partial(jax_ops.qr, mode=mode), [a], [direction]
    )


def test_errors_name_their_cause():
    with pytest.raises(ValueError, match=r"qr: a has shape \(3,\), expected \[..., m, n\]"):
        jax_ops.qr(np.ones(3))
    with pytest.raises(ValueError, match="qr: mode is 'economic', expected 'reduced' or"):
        jax_ops.qr(np.eye(3), "economic")
    with pytest.raises(NotImplementedError, match="mode 'raw' has no derivative"):
        jax.jacfwd(lambda a: jax_ops.qr(a, "raw"))(jnp.eye(3))


@pytest.mark.cuda_build
@pytest.mark.parametrize(
    ("shape", "mode", "cause"),
    [
        ((3, 3), "raw", "mode is 'raw'"),
        ((2**22 + 1, 2), "r", "max.m, n. = 4194305"),
        ((70_000, 2), "complete", "4900000000 reals"),
    ],
)
def test_what_no_kernel_serves_is_named(shape, mode, cause):
    factor = functools.partial(jax_ops.qr, mode=mode, implementation="cuda")
    with pytest.raises(ValueError, match=cause):
        lowered_for("cuda", factor, jax.ShapeDtypeStruct(shape, np.float32))
