"""Families of general test matrices, and how far a QR or an SVD of them is from exact."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from benchmarks.linalg import families

type _Maker = Callable[[np.random.Generator, np.ndarray], np.ndarray]  # From a Gaussian matrix.


def gaussian(shape: tuple[int, ...], dtype: DTypeLike, seed: int = 0) -> np.ndarray:
    zero = np.zeros((), dtype)
    parts = (*shape, 2 if np.iscomplexobj(zero) else 1)
    real: Any = zero.real.dtype
    return np.random.default_rng(seed).standard_normal(parts, real).view(dtype)[..., 0]


def _kahan(_: np.random.Generator, g: np.ndarray) -> np.ndarray:
    """Triangular and nearly singular, with no small entry on its diagonal to show it."""
    sine = 0.1 ** (1 / min(g.shape))
    upper = np.eye(*g.shape) - np.sqrt(1 - sine**2) * np.triu(np.ones(g.shape), 1)
    return sine ** np.arange(len(g))[:, None] * upper


def _decades(count: int) -> np.ndarray:
    return np.logspace(15, -15, count)


_OWN: dict[str, _Maker] = {
    "gaussian": lambda rng, g: g,
    "positive": lambda rng, g: abs(g),
    "ones": lambda rng, g: np.ones_like(g),
    "orthonormal": lambda rng, g: np.linalg.qr(g).Q,
    "zero columns": lambda rng, g: g * (np.arange(g.shape[1]) % 3 != 0),
    "duplicate columns": lambda rng, g: g[:, np.arange(g.shape[1]) // 2],
    "scaled columns": lambda rng, g: g * rng.permutation(_decades(g.shape[1])),
    "scaled rows": lambda rng, g: g * rng.permutation(_decades(len(g)))[:, None],
    "kahan": _kahan,
}


def names(dtype: DTypeLike) -> list[str]:
    """Those of eigh's families lend their eigenvalues' magnitudes as singular values."""
    return [*_OWN, *families.names(dtype)]


def one_of_each(chosen: list[str], m: int, n: int, dtype: DTypeLike) -> np.ndarray:
    """A matrix of each family, in their order."""
    rng, wide = np.random.default_rng(0), np.promote_types(dtype, np.float64)
    g = gaussian((max(m, n), min(m, n)), wide)
    basis, matrices = np.linalg.qr(g).Q, []
    for name in chosen:
        if name in _OWN:
            tall = _OWN[name](rng, g)
        else:
            tall = basis @ families.sample(name, 1, min(m, n), dtype)[0]
        matrices.append((tall if m >= n else tall.T).astype(dtype))
    return np.stack(matrices)


class Errors(NamedTuple):
    """One figure for each matrix, in the 1-norm and in units of the dtype's eps.

    Attributes:
        residual: |A - the product of the factors| / |A|.
        orthogonality: |F^H F - I|, for the worse of the orthonormal factors F.
    """

    residual: np.ndarray
    orthogonality: np.ndarray


def _norm(x: np.ndarray) -> np.ndarray:
    return abs(x).sum(-2).max(-1)


def errors(a: np.ndarray, *factors: np.ndarray) -> Errors:
    """The errors of `(Q, R)` or of `(U, S, Vh)`, computed in double precision."""
    eps, wide = np.finfo(a.dtype).eps, np.promote_types(a.dtype, np.float64)
    a, left, *rest = (np.asarray(x).astype(wide) for x in (a, *factors))
    if len(rest) == 1:
        product, orthonormal = left @ rest[0], [left]
    else:
        (s, vh), k = rest, min(a.shape[-2:])
        product, orthonormal = left[..., :k] * s[..., None, :] @ vh[..., :k, :], [left, vh.mT]
    losses = [_norm(x.conj().mT @ x - np.eye(x.shape[-1])) for x in orthonormal]
    size = _norm(a)
    return Errors(_norm(a - product) / np.where(size == 0, 1, size) / eps, np.max(losses, 0) / eps)
