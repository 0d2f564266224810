"""The rule that a vector's largest component, the first on ties, is real and positive."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax


def _peak_mask(vectors: Array) -> Array:
    peak = jnp.argmax(jnp.abs(vectors), axis=-2, keepdims=True)
    return lax.broadcasted_iota(peak.dtype, vectors.shape, vectors.ndim - 2) == peak


def _at(mask: Array, x: Array) -> Array:
    return jnp.sum(jnp.where(mask, x, 0), axis=-2, keepdims=True)


def _turned(vectors: Array) -> tuple[Array, Array]:
    """The columns under the rule, and a row of the factors that turned them."""
    at_peak = _peak_mask(vectors)
    peak = _at(at_peak, vectors)
    if not jnp.iscomplexobj(vectors):
        signs = jnp.where(peak < 0, -1, 1).astype(vectors.dtype)
        return vectors * signs, signs
    height = abs(peak)
    factors = lax.complex(peak.real / height, -peak.imag / height)
    # Turning rounds the magnitudes, so the peak keeps a lead that outlasts that.
    runner_up = jnp.max(jnp.where(at_peak, 0, abs(lax.stop_gradient(vectors))), -2, keepdims=True)
    lead = jnp.maximum(runner_up * (1 + 4 * float(jnp.finfo(height.dtype).eps)) - height, 0)
    raised = (height + lax.stop_gradient(lead)).astype(vectors.dtype)
    return jnp.where(at_peak, raised, vectors * factors), factors


def fix_phases(vectors: Array) -> Array:
    return _turned(vectors)[0] if vectors.size else vectors


def fix_pair_phases(left: Array, right: Array) -> tuple[Array, Array]:
    """Applies the rule to the columns of `right`, and turns their partners in `left` alike."""
    if right.size == 0:
        return left, right
    right, factors = _turned(right)
    widths = [(0, 0, 0)] * (left.ndim - 1) + [(0, left.shape[-1] - right.shape[-1], 0)]
    return left * lax.pad(factors, jnp.ones((), factors.dtype), widths), right


def keep_peaks_real(matrices: Sequence[Array], tangents: Sequence[Array]) -> Sequence[Array]:
    """Adds to all tangents the turn of each column that the rule makes in the first matrix."""
    ruled = matrices[0]
    if not jnp.iscomplexobj(ruled) or ruled.size == 0:
        return tangents
    at_peak = _peak_mask(ruled)
    rate = (_at(at_peak, tangents[0].imag) / _at(at_peak, ruled.real)).astype(ruled.dtype)
    return [x_dot - 1j * x * rate for x, x_dot in zip(matrices, tangents, strict=True)]
