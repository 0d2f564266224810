"""With `b`, eigh solves A v = w B v."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_ops
from tests.checks import assert_close, assert_same_bits, widened
from tests.linalg import matrices
from tests.linalg.differences import assert_follows_finite_differences
from tests.linalg.limits import wrong_phases
from tests.linalg.routes import every_dtype, every_route

both_functions = pytest.mark.parametrize("function", [jax_ops.eigh, jax_ops.eigvalsh])


def pair(rng, n, dtype=np.float32):
    """A and B whose eigenvalues are those of a `separated` matrix."""
    b = matrices.separated(rng, n, dtype)
    factor = np.linalg.cholesky(b)
    return factor @ matrices.separated(rng, n, dtype) @ factor.conj().T, b


def pairs(rng, count, n):
    return (np.stack(xs) for xs in zip(*(pair(rng, n) for _ in range(count)), strict=True))


@every_route
@every_dtype
@pytest.mark.parametrize("condition", [3, 1e4])
def test_errors_grow_with_the_condition_of_b_alone(rng, n, implementation, dtype, condition):
    a = matrices.with_spectrum(rng, rng.standard_normal(n), dtype)
    b = matrices.with_spectrum(rng, np.geomspace(1, condition, n), dtype)
    w, v = jax.device_get(jax_ops.eigh(a, b=b, implementation=implementation))
    assert (w.dtype, v.dtype) == (a.real.dtype, dtype)
    assert wrong_phases(v) == 0
    values_alone = jax_ops.eigvalsh(a, b=b, implementation=implementation)

    a, b, w, v = map(widened, (a, b, w, v))
    limit = 6 * n * float(np.finfo(dtype).eps) * condition
    assert_close((w, values_alone), [scipy.linalg.eigvalsh(a, b)] * 2, limit)
    assert_close(v.conj().T @ b @ v, np.eye(n), limit)
    assert_close(a @ v, b @ v * w, limit)


def test_with_a_subset(rng):
    a, b = pair(rng, 6)
    w, v = jax_ops.eigh(a, b=b)
    assert_close(jax_ops.eigh(a, b=b, subset_by_index=(1, 3)), (w[1:3], v[:, 1:3]), 1e-6)


@every_route
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_b_that_is_not_positive_definite_spoils_its_pair_alone(rng, n, implementation, dtype):
    a, b = (x.astype(dtype) for x in pairs(rng, 10, n))
    bad = b.copy()
    bad[1, -1, -1], bad[3], bad[5, 0, 0], bad[7, 0, -1], bad[9] = -1, 0, np.inf, np.nan, -b[9]

    def solve(b):
        options = {"b": b, "implementation": implementation}
        return jax.device_get([*jax_ops.eigh(a, **options), jax_ops.eigvalsh(a, **options)])

    for got, clean in zip(solve(bad), solve(b), strict=True):
        assert np.isnan(got[1::2]).all()
        assert np.isfinite(got[::2]).all()
        assert_same_bits(got[::2], clean[::2])


@pytest.mark.parametrize("UPLO", ["L", "U"])
def test_both_matrices_are_read_from_one_triangle(rng, UPLO):
    a, b = pair(rng, 4, np.complex64)
    used = np.tri(4, dtype=bool) if UPLO == "L" else np.tri(4, dtype=bool).T
    actual = jax_ops.eigh(np.where(used, a, np.nan), UPLO, False, b=np.where(used, b, np.nan))
    assert_close(actual, jax_ops.eigh(a, b=b), matrices.tolerance(4))


@every_route
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_derivatives_in_both(rng, n, implementation, dtype):
    directions = [matrices.gaussian(rng, (n, n), dtype) for _ in range(2)]

    def solve(a, b):
        return jax_ops.eigh(a, b=b, implementation=implementation)

    assert_follows_finite_differences(rng, solve, pair(rng, n, dtype), directions)


def test_leading_axes_broadcast_as_vmap_would(rng):
    a, b = pairs(rng, 3, 4)
    nested = jax.vmap(jax.vmap(lambda x, y: jax_ops.eigh(x, b=y), (None, 0)), (0, None))
    assert_close(jax_ops.eigh(a[:, None], b=b), nested(a, b), matrices.tolerance(4))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("shared", [False, True])
def test_a_sharded_batch_stays_sharded(rng, axis_type, shared):
    a, b = pairs(rng, 8, 4)
    mesh = jax.make_mesh((4,), ("batch",), (axis_type,), devices=jax.devices("cpu"))
    split = NamedSharding(mesh, PartitionSpec("batch"))
    operands = jax.device_put(a, split), b[0] if shared else jax.device_put(b, split)
    with jax.set_mesh(mesh):
        program = jax.jit(lambda x, y: jax_ops.eigh(x, b=y)).lower(*operands).compile()
        actual = program(*operands)
    assert "all-gather" not in program.as_text()
    assert_close(actual, jax_ops.eigh(a, b=b[0] if shared else b), matrices.tolerance(4))


@pytest.mark.parametrize(
    ("dtypes", "common"),
    [
        (("float32", "complex64"), "complex64"),
        (("int32", "int32"), "float32"),
        (("bfloat16", "bfloat16"), "bfloat16"),
        (("bfloat16", "float32"), "float32"),
    ],
)
def test_dtypes_are_promoted(dtypes, common):
    a, b = (
        jnp.diag(jnp.array(x, dtype)) for x, dtype in zip([[8, 1], [4, 1]], dtypes, strict=True)
    )
    w, v = jax_ops.eigh(a, b=b)
    assert v.dtype == common
    assert_close((w, v), (np.array([1, 2]), np.array([[0, 0.5], [1, 0]])), 1e-6)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3)])
def test_empty_axes(shape):
    w, v = jax_ops.eigh(np.ones(shape), b=np.ones(shape))
    assert (w.shape, v.shape) == (shape[:-1], shape)


@both_functions
@pytest.mark.parametrize("b", [np.eye(2), [[1, 0], [0, 1]]], ids=["array", "list"])
def test_b_in_scipys_place_is_explained(function, b):
    with pytest.raises(TypeError, match=rf"write {function.__name__}\(a, b=\.\.\.\)"):
        function(np.eye(2), b)


@both_functions
@pytest.mark.parametrize("shape", [(3,), (3, 2), (2, 2), (4, 3, 3)], ids=str)
def test_b_must_fit_a(function, shape):
    with pytest.raises(ValueError, match=r"b has shape \(.*\), expected"):
        function(np.ones((2, 3, 3)), b=np.ones(shape))
