"""SOAP for one weight, in float64 NumPy."""

import numpy as np


def along(matrices, x):
    for axis, matrix in matrices.items():
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x


class PlainSoap:
    def __init__(self, shape, axes, b1, b2, eps, refresh_every, floor):
        self.b1, self.b2, self.eps, self.refresh_every = b1, b2, eps, refresh_every
        self.floor = floor  # Of the eigenvalues, relative to the largest.
        self.steps, self.mu, self.nu = 0, np.zeros(shape), np.zeros(shape)
        self.factors = {axis: np.zeros((shape[axis],) * 2) for axis in axes}
        self.bases = {axis: np.eye(shape[axis]) for axis in axes}

    def step(self, gradient, offered_bases):
        """A singular factor has many bases, so there it checks the one offered, and takes that."""
        self.steps += 1
        inverses = {axis: q.conj().T for axis, q in self.bases.items()}
        self.mu = self.b1 * self.mu + (1 - self.b1) * gradient
        self.nu = self.b2 * self.nu + (1 - self.b2) * abs(along(inverses, gradient)) ** 2
        mean = along(inverses, self.mu) / (1 - self.b1**self.steps)
        update = along(self.bases, mean / (np.sqrt(self.nu / (1 - self.b2**self.steps)) + self.eps))

        spectra = {}
        for axis, old in self.bases.items():
            rows = np.moveaxis(gradient, axis, 0).reshape(len(old), -1)
            factor = self.factors[axis] = (
                self.b2 * self.factors[axis] + (1 - self.b2) * rows @ rows.conj().T
            )
            if (self.steps - 1) % self.refresh_every:
                continue
            w, new = np.linalg.eigh(factor)
            if np.linalg.matrix_rank(factor) < len(factor):
                new = np.asarray(offered_bases[str(axis)], factor.dtype)
                np.testing.assert_allclose(factor @ new, new * w, atol=1e-5 * w[-1])
                np.testing.assert_allclose(new.conj().T @ new, np.eye(len(new)), atol=1e-5)
            self.nu = along({axis: abs(new.conj().T @ old) ** 2}, self.nu)
            self.bases[axis], spectra[axis] = new, w
        for axis, w in spectra.items():
            sums = np.moveaxis(self.nu, axis, 0).reshape(len(w), -1).sum(axis=1)
            self.nu = along({axis: np.diag(np.maximum(w, self.floor * w[-1]) / sums)}, self.nu)
        return update
