"""What jax_ops should compute, written on `jnp.linalg.eigh` and differentiated by JAX."""

import jax.numpy as jnp


def eigh(a):
    w, v = jnp.linalg.eigh(a)
    peaks = jnp.take_along_axis(v, jnp.argmax(abs(v), axis=-2, keepdims=True), axis=-2)
    return w, v * (peaks.conj() / abs(peaks))


def matrix_function(a, f, *args):
    w, v = jnp.linalg.eigh(a)
    return (v * f(w, *args)[..., None, :]) @ v.conj().mT
