"""What jax_ops should compute, written on `jnp.linalg.eigh` and differentiated by JAX."""

import jax
import jax.numpy as jnp


def eigh(a):
    w, v = jnp.linalg.eigh(a)
    peaks = jnp.take_along_axis(v, jnp.argmax(abs(v), axis=-2, keepdims=True), axis=-2)
    return w, v * (peaks.conj() / abs(peaks))


def matrix_function(a, f, *args):
    w, v = jnp.linalg.eigh(a)
    return (v * f(w, *args)[..., None, :]) @ v.conj().mT


def svd(a):
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    peaks = jnp.take_along_axis(vh, abs(vh).argmax(axis=1, keepdims=True), axis=1)
    phases = peaks / abs(peaks)
    return u * phases.T, s, vh / phases


def polar(a, side="right"):
    return jax.scipy.linalg.polar(a, side, method="svd")
