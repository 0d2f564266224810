"""`matrix_function` and its derivatives, checked against formulas that use no eigenvectors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests.checks import assert_close, in_float64
from tests.linalg import matrices, plain
from tests.linalg.routes import every_route

# Rounding in a divided difference peaks at eps^(2/3), where the quotient hands over to the slope.
NEAR_REPEAT_TOLERANCE = 4 * float(np.finfo(np.float32).eps) ** (2 / 3)


def symmetrised(a):
    return (a + a.conj().mT) / 2


def expm(a):
    """The Taylor series by Horner's rule, exact to rounding for norms up to 4."""
    identity = jnp.eye(len(a), dtype=a.dtype)
    return jax.lax.fori_loop(0, 40, lambda i, tail: identity + a @ tail / (40 - i), identity)


def exponential(a, implementation=None):
    return jax_ops.matrix_function(a, jnp.exp, implementation=implementation)


def true_exponential(a):
    return expm(symmetrised(a))


def damped_inverse(a, damping):
    return jax_ops.matrix_function(a, lambda w, d: 1 / (w + d), damping)


def true_damped_inverse(a, damping):
    return jnp.linalg.inv(symmetrised(a) + damping[..., None, None] * jnp.eye(a.shape[-1]))


def first_order(function):
    """The value, its tangent along `direction`, and `direction` pulled back."""

    def derivatives(a, direction):
        value, tangent = jax.jvp(function, (a,), (direction,))
        return value, tangent, jax.vjp(function, a)[1](direction)

    return derivatives


@every_route
def test_value_and_first_derivatives_at_low_rank(rng, n, implementation):
    a = matrices.with_spectrum(rng, [2, 1, *[0] * (n - 2)], np.float32)
    direction = matrices.gaussian(rng, (n, n), np.float32)
    actual = jax.jit(first_order(lambda x: exponential(x, implementation)))(a, direction)
    expected = in_float64(first_order(true_exponential), a, direction)
    assert_close(actual, expected, NEAR_REPEAT_TOLERANCE)


def test_first_derivatives_at_every_gap(rng):
    gaps = [0, *np.logspace(-9, 0, 37)]
    spectra = [[-1, 0, gap, 1, 1 + gap] for gap in gaps]
    stack = [np.zeros((5, 5)), np.eye(5), *map(np.diag, spectra)]
    stack += [matrices.with_spectrum(rng, spectrum) for spectrum in spectra]
    a = np.array(stack, np.float32)
    direction = matrices.gaussian(rng, a.shape, np.float32)
    expected = in_float64(jax.vmap(first_order(true_exponential)), a, direction)
    assert_close(jax.jit(first_order(exponential))(a, direction), expected, NEAR_REPEAT_TOLERANCE)


def test_small_eigenvalues_are_not_mistaken_for_equal_ones():
    w = np.array([1e-12, 2e-12, 1e-9, 1], np.float32)
    ones = np.ones((4, 4), np.float32)
    _, tangent = jax.jit(
        lambda a: jax.jvp(lambda x: jax_ops.matrix_function(x, jnp.sqrt), (a,), (ones,))
    )(np.diag(w))
    np.testing.assert_allclose(tangent, 1 / np.add.outer(np.sqrt(w), np.sqrt(w)), rtol=1e-5)


def test_clamping_eigenvalues_that_round_below_zero(rng):
    factor = matrices.gaussian(rng, (6, 2), np.float32)

    def root(x):
        gram = jnp.matmul(x, x.T, precision="highest")
        return jax_ops.matrix_function(gram, lambda w: jnp.sqrt(jnp.maximum(w, 0) + 0.1))

    def with_gradient(square):
        return lambda x: (square(x), jax.grad(lambda y: jnp.sum(jnp.sin(square(y))))(x))

    actual = jax.jit(with_gradient(lambda x: jnp.matmul(root(x), root(x), precision="highest")))
    expected = in_float64(with_gradient(lambda x: x @ x.T + 0.1 * jnp.eye(6)), factor)
    assert_close(actual(factor), expected, NEAR_REPEAT_TOLERANCE)


@pytest.mark.parametrize(
    ("leading", "damping_shape"), [((3,), ()), ((3,), (3,)), ((2, 3), (2, 1)), ((), (3,))], ids=str
)
def test_args_broadcast_and_are_differentiable(rng, leading, damping_shape):
    # n equals the batch size, so only values can expose an argument laid along the wrong axis.
    a = np.broadcast_to(np.diag([1.0, 1, 2]), (*leading, 3, 3)).astype(np.float32)
    damping = rng.uniform(0.1, 1, damping_shape).astype(np.float32)

    def with_gradient(f):
        return lambda *xs: (f(*xs), jax.grad(lambda ys: jnp.sum(jnp.sin(f(*ys))))(xs))

    expected = in_float64(with_gradient(true_damped_inverse), a, damping)
    assert_close(jax.jit(with_gradient(damped_inverse))(a, damping), expected, 1e-5)


def test_f_sees_scalars_and_any_number_of_args():
    def f(w, threshold, power):
        return jax.lax.cond(w > threshold, lambda: w**power, lambda: -w)

    actual = jax.jit(lambda a: jax_ops.matrix_function(a, f, 1.5, 2))(np.diag([3, 1]))
    assert_close(actual, np.diag([9, -1]), 1e-6)


def test_f_may_close_over_a_differentiated_value():
    def trace(scale):
        return jnp.trace(jax_ops.matrix_function(np.eye(3), lambda w: jnp.exp(scale * w)))

    assert_close(jax.jit(jax.grad(trace))(2.0), 3 * np.exp(2), 1e-6)


def test_complex_matrices(rng):
    a = matrices.with_spectrum(rng, [1, 1, 2, 0], np.complex64)
    direction = matrices.gaussian(rng, (4, 4), np.complex64)
    expected = in_float64(first_order(true_exponential), a, direction)
    assert_close(jax.jit(first_order(exponential))(a, direction), expected, NEAR_REPEAT_TOLERANCE)


def test_complex_f_of_a_real_matrix(rng):
    a = matrices.with_spectrum(rng, [1, 1, 2, 0], np.float32)
    direction = matrices.gaussian(rng, (4, 4), np.float32)

    def with_tangent(f):
        return lambda x, dx: jax.jvp(f, (x,), (dx,))

    ours = with_tangent(lambda x: jax_ops.matrix_function(x, lambda w: jnp.exp(1j * w)))
    expected = in_float64(with_tangent(lambda x: expm(1j * symmetrised(x))), a, direction)
    assert_close(jax.jit(ours)(a, direction), expected, NEAR_REPEAT_TOLERANCE)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision(rng, dtype):
    a = matrices.separated(rng, 5).astype(dtype)
    actual = jax.jit(exponential)(a)
    assert actual.dtype == dtype
    assert_close(actual, in_float64(true_exponential, a), float(jnp.finfo(dtype).eps))


def test_empty_matrices():
    a = np.ones((2, 0, 0), np.float32)
    results = jax.jit(first_order(exponential))(a, a)
    assert [x.shape for x in jax.tree.leaves(results)] == [a.shape] * 3


def test_a_matrix_that_is_not_finite_gives_nan_even_for_a_constant_f():
    a = np.array([np.eye(2), [[1, np.inf], [0, 1]]], np.float32)
    actual = jax.jit(lambda x: jax_ops.matrix_function(x, lambda w: 1.0))(a)
    np.testing.assert_array_equal(actual, [np.eye(2), np.full((2, 2), np.nan)])


def curvature(function):
    """A Hessian-vector product by each pair of modes."""

    def products(a, direction):
        def loss(x):
            return jnp.sum(jnp.sin(function(x) / 10))

        def along(g):
            return lambda x: jax.jvp(g, (x,), (direction,))[1]

        return (
            along(jax.grad(loss))(a),
            jax.grad(along(loss))(a),
            jax.grad(lambda x: jnp.sum(jax.grad(loss)(x) * direction))(a),
            along(along(function))(a),
        )

    return products


@every_route
def test_second_derivatives_at_distinct_eigenvalues(rng, n, implementation):
    a, direction = matrices.separated(rng, n), matrices.gaussian(rng, (n, n))
    actual = jax.jit(curvature(lambda x: exponential(x, implementation)))(a, direction)
    expected = in_float64(curvature(lambda x: plain.matrix_function(x, jnp.exp)), a, direction)
    # Second divided differences lose up to eps^(1/3) where the quotient hands over to the slope.
    assert_close(actual, expected, float(np.finfo(np.float32).eps) ** (1 / 3))


def test_second_derivatives_at_equal_eigenvalues_are_right_or_not_finite(rng):
    # The solver finds the last ones' eigenvalues equal only to within rounding.
    stack = [np.eye(4), np.diag([2, 1, 1, 0]), np.ones((4, 4)), np.ones((4, 4)) - np.eye(4)]
    stack += [matrices.with_spectrum(rng, [1, 1, 2, 0]) for _ in range(20)]
    a = np.array(stack, np.float32)
    direction = matrices.gaussian(rng, a.shape, np.float32)
    actual = jax.device_get(jax.jit(jax.vmap(curvature(exponential)))(a, direction))
    expected = in_float64(jax.vmap(curvature(true_exponential)), a, direction)
    for got, true in zip(actual, expected, strict=True):
        assert_close(np.where(np.isfinite(got), got, true), true, 1e-4)


def test_second_derivative_in_args_alone_is_finite_at_equal_eigenvalues():
    second = jax.hessian(lambda damping: jnp.trace(damped_inverse(np.eye(3), damping)))
    assert_close(jax.jit(second)(1.0), 3 * 2 / 2**3, 1e-6)


def test_f_must_be_a_function():
    with pytest.raises(TypeError, match="f is str, expected a function"):
        jax_ops.matrix_function(np.eye(2), "sqrt")


def test_f_must_return_a_scalar():
    with pytest.raises(ValueError, match=r"f returned shape \(2,\), expected a scalar"):
        jax.eval_shape(lambda a: jax_ops.matrix_function(a, lambda w: w * jnp.ones(2)), np.eye(2))


def test_args_must_broadcast_with_the_leading_axes():
    with pytest.raises(ValueError, match=r"args have shapes \[\(2,\)\].*axes of a, \(3,\)"):
        damped_inverse(np.ones((3, 2, 2)), np.ones(2))
