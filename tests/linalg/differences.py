"""Checks derivatives against central differences, in double precision."""

import jax
import jax.numpy as jnp

from tests.checks import assert_close
from tests.linalg import matrices

_STEP = 1e-6


def assert_follows_finite_differences(rng, function, operands, directions):
    """The tangents, the gradient of a random loss, and that gradient's tangents."""
    shapes = jax.tree.leaves(jax.eval_shape(function, *operands))
    weights = [matrices.gaussian(rng, x.shape, x.dtype) for x in shapes]

    def loss(xs):
        results = jax.tree.leaves(function(*xs))
        return sum(jnp.sum(w * x).real for w, x in zip(weights, results, strict=True))

    @jax.jit
    def with_tangents(xs):
        return jax.jvp(
            lambda ys: (function(*ys), jax.value_and_grad(loss)(ys)), (xs,), (directions,)
        )

    def moved(step):
        return with_tangents([x + step * d for x, d in zip(operands, directions, strict=True)])

    (_, (_, gradient)), tangents = moved(0)
    differences = jax.tree.map(
        lambda x, y: (x - y) / (2 * _STEP), moved(_STEP)[0], moved(-_STEP)[0]
    )
    assert_close(tangents, differences, 1e-5)
    slope = sum(jnp.sum(g * d).real for g, d in zip(gradient, directions, strict=True))
    assert_close(slope, differences[1][0], 1e-5)
