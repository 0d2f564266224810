"""`psd` and `rtol`: the manual's recipes on singular matrices, against formulas in the factor."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests.checks import assert_close, in_float64
from tests.linalg import matrices, plain

EPS = float(np.finfo(np.float32).eps)


def root(a):
    return jax_ops.matrix_function(a, jnp.sqrt, psd=True)


def damped_inverse_root(a):
    return jax_ops.matrix_function(a, lambda w, d: (w + d) ** -0.5, 0.1, psd=True)


def damped_logarithm(a):
    return jax_ops.matrix_function(a, lambda w, d: jnp.log(w + d), 0.1, psd=True)


def pseudo_inverse(a):
    return jax_ops.matrix_function(a, jnp.reciprocal, rtol=1e-5)


def through_the_small_gram(f, at_zero):
    """f(X X^T), from X^T X, whose eigenvalues are positive and distinct."""

    def function(x):
        inner = plain.matrix_function(x.T @ x, lambda w: (f(w) - at_zero) / w)
        return at_zero * jnp.eye(len(x)) + x @ inner @ x.T

    return function


def derivatives(function):
    def of(x, direction, weights):
        def loss(y):
            return jnp.sum(weights * function(y))

        return (
            *jax.jvp(function, (x,), (direction,)),
            *jax.jvp(jax.grad(loss), (x,), (direction,)),
        )

    return of


@pytest.mark.parametrize(("n", "rank"), [(5, 1), (8, 3), (64, 32)])
@pytest.mark.parametrize(
    ("recipe", "f", "at_zero", "tolerance"),
    [
        # The root of an eigenvalue that rounds to a few eps is all the error.
        (root, jnp.sqrt, 0, 10 * EPS**0.5),
        (lambda a: jax_ops.matrix_function(a, jnp.sqrt, rtol=1e-5), jnp.sqrt, 0, 1e-3),
        (damped_inverse_root, lambda w: (w + 0.1) ** -0.5, 0.1**-0.5, 1e-3),
        (damped_logarithm, lambda w: jnp.log(w + 0.1), np.log(0.1), 1e-3),
        (pseudo_inverse, jnp.reciprocal, 0, 1e-3),
    ],
    ids=["root", "truncated root", "damped inverse root", "damped logarithm", "pseudo-inverse"],
)
def test_recipes_to_second_order_at_fixed_rank(rng, n, rank, recipe, f, at_zero, tolerance):
    x, direction = (matrices.gaussian(rng, (n, rank), np.float32) / n**0.5 for _ in range(2))
    weights = matrices.gaussian(rng, (n, n), np.float32)
    ours = derivatives(lambda y: recipe(jnp.matmul(y, y.T, precision="highest")))
    expected = in_float64(derivatives(through_the_small_gram(f, at_zero)), x, direction, weights)
    assert_close(jax.jit(ours)(x, direction, weights), expected, tolerance)


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize(
    "clamp", [lambda w: w, lambda w: jnp.maximum(w, 0)], ids=["bare", "clamped"]
)
@pytest.mark.parametrize(
    "a", [np.full((5, 5), 2.0), np.diag([10.0, 0, 0, 0, -1e-7])], ids=["rounded", "exact"]
)
def test_derivatives_at_zero_are_one_sided(jacobian, clamp, a):
    def trace(s):
        shifted = a + s * jnp.eye(5)
        return jnp.trace(
            jax_ops.matrix_function(shifted, lambda w: (clamp(w) + 0.1) ** -0.5, psd=True)
        )

    assert_close(jacobian(trace)(0.0), -0.5 * (4 * 0.1**-1.5 + 10.1**-1.5), 1e-4)


def test_rtol_goes_by_magnitude_and_broadcasts():
    a = np.diag([-4.0, -1, 0, 2])
    inverses = jax_ops.matrix_function(a, jnp.reciprocal, rtol=np.array([0, 0.25, 1]))
    expected = [np.diag(x) for x in ([-0.25, -1, 0, 0.5], [-0.25, 0, 0, 0.5], [0, 0, 0, 0])]
    assert_close(inverses, np.array(expected), 1e-6)


@pytest.mark.parametrize("recipe", [root, pseudo_inverse])
def test_the_zero_matrix_and_one_that_is_not_finite(recipe):
    a = np.array([np.zeros((3, 3)), np.full((3, 3), np.nan)], np.float32)
    for x in (recipe(a), jax.grad(lambda y: jnp.sum(recipe(y)))(a)):
        np.testing.assert_array_equal(x, a)


def test_dropped_eigenvalues_leave_the_gradient_of_args_finite():
    def trace(power):
        return jnp.trace(jax_ops.matrix_function(np.diag([0.0, 2]), jnp.power, power, rtol=1e-6))

    assert_close(jax.grad(trace)(-1.0), np.log(2) / 2, 1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"psd": 1}, TypeError, "psd is int, expected a bool"),
        ({"rtol": -1.0}, ValueError, "rtol is -1.0, expected numbers of at least 0"),
        ({"rtol": np.nan}, ValueError, "rtol is nan"),
        ({"rtol": "auto"}, ValueError, "rtol is 'auto'"),
        ({"rtol": np.ones(2)}, ValueError, r"rtol and args have shapes \[\(2,\)\]"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        jax_ops.matrix_function(np.ones((3, 2, 2)), jnp.sqrt, **options)
