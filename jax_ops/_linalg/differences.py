"""Divided differences of a function between eigenvalues, which may be close or equal.

Each has two estimates: a quotient, which rounding ruins at small gaps, and a formula in the
function's derivatives, which is poor at large ones. The formula serves wherever it explains the
quotient's numerator to within rounding. That needs no scale, and holds for piecewise functions.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ops._linalg.products import matmul


def _pairs(x: Array) -> tuple[Array, Array]:
    return x[..., :, None], x[..., None, :]


def _divide(x: Array, gap: Array, unused: Array) -> Array:
    return x / jnp.where(unused, 1, gap).astype(x.dtype)


def _explains(estimate: Array, gap: Array, numerator: Array, noise: Array) -> Array:
    misfit = abs(numerator - estimate * gap.astype(estimate.dtype))
    return (gap == 0) | (jnp.isfinite(estimate) & (misfit <= noise))


class FirstDifferences(NamedTuple):
    """L_ij = (f_i - f_j) / (w_i - w_j), and how it came about."""

    values: Array
    close: Array  # Where it is the mean of f'.
    rounding: Array  # Of f_i - f_j.
    scale: Array  # What the eigenvalues' own rounding inside f is relative to.


def first_differences(w: Array, values: Array, slopes: Array) -> FirstDifferences:
    eps = float(jnp.finfo(w.dtype).eps)
    (w_i, w_j), (f_i, f_j), (slope_i, slope_j) = map(_pairs, (w, values, slopes))
    gap, rise, mean_slope = w_i - w_j, f_i - f_j, slope_i / 2 + slope_j / 2
    # Where f is nearly straight, rounding may be at the scale of the whole matrix, as in
    # log(1 + w) for a tiny w.
    straight = abs(slope_i - slope_j) <= eps ** (1 / 3) * abs(mean_slope)
    largest = jnp.max(abs(w), axis=-1, initial=0)[..., None, None]
    scale = jnp.where(straight, largest, jnp.maximum(abs(w_i), abs(w_j)))
    rounding = 2 * eps * (abs(f_i) + abs(f_j) + abs(mean_slope) * scale)
    close = _explains(mean_slope, gap, rise, rounding)
    return FirstDifferences(given_close_pairs(close, w, values, slopes), close, rounding, scale)


def given_close_pairs(close: Array, w: Array, values: Array, slopes: Array) -> Array:
    """L, which is then linear in the function."""
    (w_i, w_j), (f_i, f_j), (slope_i, slope_j) = map(_pairs, (w, values, slopes))
    return jnp.where(close, slope_i / 2 + slope_j / 2, _divide(f_i - f_j, w_i - w_j, close))


def second_order_term(
    e: Array, g: Array, w: Array, values: Array, slopes: Array, curvatures: Array
) -> Array:
    """The sum over k of f[w_i, w_k, w_j] (E_ik G_kj + G_ik E_kj), with no array of n^3 entries.

    f[w_i, w_k, w_j] is (L_ik - L_jk) / (w_i - w_j), or the mean of f[w_i, w_i, w_k] and
    f[w_j, w_j, w_k]. Either way the sum is a few matrix products.
    """
    eps = float(jnp.finfo(w.dtype).eps)
    first = first_differences(w, values, slopes)
    (w_i, w_j), (slope_i, _), (bend_i, bend_j) = map(_pairs, (w, slopes, curvatures))
    gap = w_i - w_j

    quotient_noise = _divide(first.rounding, abs(gap), gap == 0)
    trapezoid_error = jnp.minimum(
        abs((bend_i - bend_j) * gap.astype(bend_i.dtype)) / 6, quotient_noise
    )
    noise = jnp.where(first.close, trapezoid_error, quotient_noise)
    noise += 2 * eps * (abs(first.values) + jnp.where(first.close, abs(bend_i) * first.scale, 0))

    taylor, numerator = bend_i / 3 + bend_j / 6, slope_i - first.values
    close = _explains(taylor, gap, numerator, noise + 2 * eps * abs(slope_i))
    doubled = jnp.where(close, taylor, _divide(numerator, gap, close))  # f[w_i, w_i, w_j]
    close = _close_for_every_third(*lax.stop_gradient((gap, first.values, doubled, noise)))

    def with_left(weights: Array) -> Array:
        return matmul(weights * e, g) + matmul(weights * g, e)

    def with_right(weights: Array) -> Array:
        return matmul(e, weights.mT * g) + matmul(g, weights.mT * e)

    mean = with_left(doubled) / 2 + with_right(doubled) / 2
    quotient = _divide(with_left(first.values) - with_right(first.values), gap, close)
    return jnp.where(close, mean, quotient)


@jax.jit
def _close_for_every_third(gap: Array, first: Array, doubled: Array, noise: Array) -> Array:
    def check(close: Array, columns: tuple[Array, ...]) -> tuple[Array, None]:
        (first_i, first_j), (doubled_i, doubled_j), (noise_i, noise_j) = map(_pairs, columns)
        mean = doubled_i / 2 + doubled_j / 2
        return close & _explains(mean, gap, first_i - first_j, 2 * (noise_i + noise_j)), None

    columns = tuple(jnp.moveaxis(x, -1, 0) for x in (first, doubled, noise))
    # A start that depends on `noise` has its shape and its sharding.
    return lax.scan(check, ~(noise < 0), columns, unroll=4)[0]
