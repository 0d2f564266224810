"""eigh's derivatives are JAX's, except where those are wrong or needlessly not finite."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests.checks import assert_close, in_float64
from tests.linalg import matrices, plain
from tests.linalg.differences import assert_follows_finite_differences
from tests.linalg.routes import every_route

both_modes = pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])


def derivatives_of(eigh):
    """Both modes at first order, then a Hessian-vector product each way."""

    def derivatives(a, direction, weights):
        def loss(x):
            w, v = eigh(x)
            # Squared magnitudes do not depend on the phase of a complex eigenvector.
            return jnp.sum(jnp.sin(w)) + jnp.sum(weights * (v * v.conj()).real)

        def slope(x):
            return jax.jvp(loss, (x,), (direction,))[1]

        gradient, curvature = jax.jvp(jax.grad(loss), (a,), (direction,))
        tangents = jax.jvp(lambda x: abs(eigh(x)[1]) ** 2, (a,), (direction,))[1]
        return tangents, gradient, curvature, jax.grad(slope)(a)

    return derivatives


def assert_derivatives_match(rng, ours, theirs, n, dtype=np.float32):
    a = matrices.separated(rng, n, dtype)
    operands = a, matrices.gaussian(rng, (n, n), dtype), matrices.gaussian(rng, (n, n), np.float32)
    expected = in_float64(derivatives_of(theirs), *operands)
    assert_close(jax.jit(derivatives_of(ours))(*operands), expected, matrices.tolerance(n, dtype))


@every_route
def test_equal_to_jax_to_second_order(rng, n, implementation):
    eigh = functools.partial(jax_ops.eigh, implementation=implementation)
    assert_derivatives_match(rng, eigh, jnp.linalg.eigh, n)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float64, np.complex64, np.complex128])
def test_equal_to_jax_in_other_dtypes(rng, dtype):
    assert_derivatives_match(rng, jax_ops.eigh, jnp.linalg.eigh, 5, dtype)


@every_route
@pytest.mark.parametrize("dtype", ["complex128"])
def test_complex_phases_move_as_finite_differences_show(rng, n, implementation, dtype):
    a, direction = matrices.separated(rng, n, dtype), matrices.gaussian(rng, (n, n), dtype)
    assert_follows_finite_differences(
        rng, lambda x: jax_ops.eigh(x, implementation=implementation), [a], [direction]
    )


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("UPLO", ["L", "U"])
def test_one_triangle_differentiates_the_function_computed(rng, UPLO, dtype):
    def mirrored(a):
        strict = jnp.tril(a, -1) if UPLO == "L" else jnp.triu(a, 1)
        return jnp.linalg.eigh(strict + strict.conj().T + jnp.diag(jnp.diag(a).real))

    assert_derivatives_match(rng, lambda a: jax_ops.eigh(a, UPLO, False), mirrored, 5, dtype)


@pytest.mark.parametrize("unused", [9, np.nan])
def test_the_unused_triangle_changes_nothing_under_grad(unused):
    a = np.array([[2, unused], [1, 5]], np.float32)
    value, gradient = jax.value_and_grad(lambda x: jax_ops.eigvalsh(x, symmetrize_input=False)[0])(
        a
    )
    w, v = np.linalg.eigh([[2, 1], [1, 5]])
    x, y = v[:, 0]
    assert_close((value, gradient), (w[0], np.array([[x * x, 0], [2 * x * y, y * y]])), 1e-6)
    assert gradient[0, 1] == 0


@both_modes
def test_large_eigenvalues_one_rounding_step_apart(jacobian):
    a = np.diag([2.0**24, 2.0**24 + 2, 2.0**24 + 4]).astype(np.float32)
    expected = in_float64(jacobian(plain.eigh), a)
    assert_close(jax.jit(jacobian(jax_ops.eigh))(a), expected, 1e-6)


@both_modes
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_simple_eigenvector_beside_equal_eigenvalues(jacobian, implementation):
    def simple_vector(a):
        return jax_ops.eigh(a, implementation=implementation).eigenvectors[:, 2]

    # First-order perturbation: dv_i = (dA_i0 + dA_0i) / 2 / (4 - 1).
    expected = np.zeros((3, 3, 3))
    for i in (1, 2):
        expected[i, i, 0] = expected[i, 0, i] = 1 / 6
    assert_close(jax.jit(jacobian(simple_vector))(np.diag([4.0, 1, 1])), expected, 1e-6)


@both_modes
def test_a_simple_complex_eigenvector_beside_equal_eigenvalues(jacobian):
    def imaginary_part(x):
        return jax_ops.eigh(np.diag([4.0, 1, 1]) + 1j * x).eigenvectors[:, 2].imag

    expected = np.zeros((3, 3, 3))
    for i in (1, 2):
        expected[i, i, 0], expected[i, 0, i] = 1 / 6, -1 / 6
    assert_close(jax.jit(jacobian(imaginary_part))(np.zeros((3, 3))), expected, 1e-6)


@both_modes
def test_a_symmetric_function_of_equal_eigenvalues(jacobian):
    log_determinant = jacobian(lambda a: jnp.sum(jnp.log(jax_ops.eigh(a).eigenvalues)))
    assert_close(jax.jit(log_determinant)(np.diag([4.0, 1, 1])), np.diag([0.25, 1, 1]), 1e-6)


@both_modes
def test_an_eigenvector_of_equal_eigenvalues_has_no_finite_derivative(jacobian):
    def component_sum(a):
        return jnp.sum(jax_ops.eigh(a).eigenvectors[:, 0])

    assert not np.isfinite(jax.jit(jacobian(component_sum))(np.diag([4.0, 1, 1]))[1, 2])


@both_modes
def test_equal_eigenvalues_never_give_a_finite_wrong_value(jacobian):
    """Dropping the pair's coupling, a common workaround, would report zeros here."""

    def rebuilt(a):
        w, v = jax_ops.eigh(a)
        return jnp.matmul(v * w, v.T, precision="highest")

    a = np.diag([4.0, 1, 1])
    actual = np.asarray(jax.jit(jacobian(rebuilt))(a))
    true = in_float64(jacobian(lambda x: (x + x.T) / 2), a)
    assert (np.isclose(actual, true, atol=1e-6) | ~np.isfinite(actual)).all()


def test_bad_matrices_do_not_spoil_their_neighbours_gradients(rng):
    a = np.stack([matrices.separated(rng, 3), np.eye(3), np.full((3, 3), np.nan)]).astype("f")

    def gradient_of(eigh):
        return jax.grad(lambda x: jnp.sum(eigh(x)[1] ** 3))

    actual = np.asarray(jax.jit(gradient_of(jax_ops.eigh))(a))
    assert_close(actual[0], in_float64(gradient_of(plain.eigh), a[0]), matrices.tolerance(3))
    assert np.isnan(actual[2]).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_gradient(rng, dtype):
    def gradient_of(eigh):
        return jax.vmap(jax.grad(lambda x: eigh(x)[0][-1] + eigh(x)[1][0, 0]))

    a = matrices.separated(rng, 5).astype(dtype)[None]
    gradient = jax.jit(gradient_of(jax_ops.eigh))(a)
    assert gradient.dtype == dtype
    # The two terms are rounded, and then their sum.
    assert_close(gradient, in_float64(gradient_of(plain.eigh), a), 2 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("n", [0, 1])
def test_smallest_sizes(n):
    def total(a):
        return sum(jnp.sum(x) for x in jax_ops.eigh(a))

    a = np.full((2, n, n), 3, np.float32)
    assert_close(jax.jit(jax.grad(total))(a), np.ones_like(a), 1e-6)
