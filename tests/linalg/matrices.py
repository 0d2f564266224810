"""Matrices whose eigenvectors are well conditioned, so that two solvers can be compared."""

import numpy as np


def gaussian(rng, shape, dtype=np.float64):
    x = rng.standard_normal(shape)
    if np.issubdtype(dtype, np.complexfloating):
        x = x + 1j * rng.standard_normal(shape)
    return x.astype(dtype)


def with_spectrum(rng, eigenvalues, dtype=np.float64):
    """An exactly Hermitian matrix with random eigenvectors."""
    n = len(eigenvalues)
    q, _ = np.linalg.qr(gaussian(rng, (n, n), np.promote_types(dtype, np.float64)))
    a = (q * eigenvalues) @ q.conj().T
    return ((a + a.conj().T) / 2).astype(dtype)


def separated(rng, n, dtype=np.float64):
    """Eigenvalues between 1 and 3, at least 1 / n apart."""
    return with_spectrum(rng, 1 + (2 * np.arange(n) + rng.uniform(size=n)) / n, dtype)


def lopsided(rng, n, dtype=np.float64):
    """A `separated` matrix plus a part that symmetrising removes."""
    skew = gaussian(rng, (n, n), dtype) / n
    return separated(rng, n, dtype) + (skew - skew.conj().T)


def tolerance(n, dtype=np.float32):
    """For eigenvectors of `separated` matrices and what is built on them.

    A backward error of some 30 eps is magnified by |A| / gap, which is 3n.
    """
    return 100 * n * float(np.finfo(dtype).eps)


def with_singular_values(rng, m, n, dtype=np.float64, values=None):
    """By default they lie between 1 and 3, at least 1 / min(m, n) apart."""
    k, wide = min(m, n), np.promote_types(dtype, np.float64)
    if values is None:
        values = 1 + (2 * np.arange(k) + rng.uniform(size=k)) / k
    u, v = (np.linalg.qr(gaussian(rng, (size, k), wide)).Q for size in (m, n))
    return ((u * values) @ v.conj().T).astype(dtype)
