"""`subset_by_index` gives a slice of the whole answer, and that slice's derivatives."""

import functools
import re

import jax
import numpy as np
import pytest

import jax_ops
from benchmarks.linalg import families
from tests.checks import assert_close, in_float64, kernel_calls, lowered_for
from tests.linalg import matrices, plain
from tests.linalg.differences import assert_follows_finite_differences
from tests.linalg.limits import assert_accurate
from tests.linalg.routes import every_dtype, every_route

both_functions = pytest.mark.parametrize("function", [jax_ops.eigh, jax_ops.eigvalsh])


@every_route
@every_dtype
def test_is_the_slice(rng, n, implementation, dtype):
    a = np.stack([matrices.lopsided(rng, n, dtype) for _ in range(3)])
    w, v = in_float64(plain.eigh, a)
    for start, stop in [(0, 1), (1, n - 1), (n - 2, n), (2, 2)]:
        options = {"subset_by_index": (start, stop), "implementation": implementation}
        expected = w[:, start:stop], v[:, :, start:stop]
        assert_close(jax_ops.eigh(a, **options), expected, matrices.tolerance(n, dtype))
        assert_close(jax_ops.eigvalsh(a, **options), expected[0], matrices.tolerance(n, dtype))


@pytest.mark.gpu
@every_dtype
def test_every_family(dtype):
    names = families.names(dtype)
    a = families.one_of_each(names, 300, dtype)
    w, v = jax_ops.eigh(a, subset_by_index=(101, 250), implementation="cuda")
    assert_accurate(a, w, v, names)
    np.testing.assert_array_equal(w, jax_ops.eigh(a).eigenvalues[:, 101:250])


@every_route
def test_a_matrix_that_is_not_finite_gives_nan_for_itself_alone(n, implementation):
    a = families.sample("dense", 2, n)
    a[1, 0, 0] = np.inf
    for x in jax_ops.eigh(a, subset_by_index=(1, 3), implementation=implementation):
        assert np.isfinite(x[0]).all()
        assert np.isnan(x[1]).all()


@every_route
@both_functions
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_derivatives(rng, n, implementation, function, dtype):
    a, direction = matrices.separated(rng, n, dtype), matrices.gaussian(rng, (n, n), dtype)
    solve = functools.partial(function, subset_by_index=(1, 3), implementation=implementation)
    assert_follows_finite_differences(rng, solve, [a], [direction])


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_equal_eigenvalues_outside_it_do_no_harm(jacobian):
    a = np.diag([4.0, 1, 1])
    actual = jacobian(lambda x: jax_ops.eigh(x, subset_by_index=(2, 3))[1][:, 0])(a)
    assert_close(actual, jacobian(lambda x: jax_ops.eigh(x)[1][:, 2])(a), 1e-6)


@pytest.mark.cuda_build
def test_the_kernels_write_no_other_vectors():
    solve = functools.partial(jax_ops.eigh, subset_by_index=[90, np.int64(97)])
    (call,) = kernel_calls(lowered_for("cuda", solve, np.ones((2, 100, 100), np.float32)))
    assert re.findall(r"tensor<([\dx]+)xf32>", call.split("->")[-1]) == ["2x7", "2x100x7"]


@both_functions
@pytest.mark.parametrize(
    ("subset", "error", "message"),
    [
        ((0, 4), ValueError, r"is \(0, 4\), expected 0 <= start <= stop <= 3"),
        ((-2, -1), ValueError, "expected 0 <= start"),
        ((2, 1), ValueError, "expected 0 <= start"),
        (2, TypeError, r"is 2, expected \(start, stop\)"),
        ((0, 1, 2), TypeError, r"expected \(start, stop\)"),
        ((0, 1.0), TypeError, r"\[1\] is 1.0, expected a static integer"),
    ],
)
def test_bad_subsets_are_named(function, subset, error, message):
    with pytest.raises(error, match=f"subset_by_index.*{message}"):
        function(np.eye(3), subset_by_index=subset)
