"""Families of Hermitian test matrices, each hard for some part of an eigensolver."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator
from numpy.typing import DTypeLike

from benchmarks.threads import parallel_map

_LARGEST_FRESH_BASIS = 64
_ENTRIES_PER_JOB = 2**20
_SINGLE_SCALES = {"1e19": 1e19, "1e-19": 1e-19}
_DOUBLE_SCALES = {"1e150": 1e150, "1e-150": 1e-150}


@dataclasses.dataclass(frozen=True)
class _Source:
    """Random numbers for matrices that will be rounded to `dtype`."""

    rng: Generator
    dtype: np.dtype

    @property
    def eps(self) -> float:
        return float(np.finfo(self.dtype).eps)

    def as_close_as(self, size: float) -> float:
        """What is as far towards this dtype's eps as `size` is towards float32's."""
        return size ** math.log(self.eps, np.finfo(np.float32).eps)

    def gaussian(self, *shape: int) -> np.ndarray:
        if self.dtype.kind == "c":
            return self.rng.standard_normal((*shape, 2)).view(np.complex128)[..., 0]
        return self.rng.standard_normal(shape)

    def signs(self, *shape: int) -> np.ndarray:
        return self.rng.choice([-1.0, 1.0], shape)

    def phases(self, *shape: int) -> np.ndarray:
        if self.dtype.kind == "c":
            return np.exp(2j * np.pi * self.rng.random(shape))
        return self.signs(*shape)


# Maps (source, batch, n) to matrices [batch, n, n] in double precision that are exactly Hermitian.
type _Maker = Callable[[_Source, int, int], np.ndarray]


def _symmetrize(a: np.ndarray) -> np.ndarray:
    total = a + a.mT.conj()
    total *= 0.5
    return total


def _from_diagonals(*diagonals: np.ndarray) -> np.ndarray:
    """Matrices with `diagonals[k]`, of shape `[batch, n - k]`, at distance k from the main one."""
    batch, n = diagonals[0].shape
    a = np.zeros((batch, n, n), np.result_type(*diagonals))
    for distance, entries in enumerate([diagonals[0].real, *diagonals[1:]]):
        i = np.arange(n - distance)
        a[:, i, i + distance], a[:, i + distance, i] = entries, entries.conj()
    return a


def _dense(source: _Source, batch: int, n: int) -> np.ndarray:
    return _symmetrize(source.gaussian(batch, n, n))


def _graded(decades: int, direction: int) -> _Maker:
    """D G D, where D falls from 1 to 10^-decades, or for direction -1 rises."""

    def make(source: _Source, batch: int, n: int) -> np.ndarray:
        grades = np.logspace(0, -decades, n)[::direction]
        a = _dense(source, batch, n)
        a *= np.outer(grades, grades)
        return a

    return make


@functools.lru_cache(maxsize=2)
def _shared_basis(n: int, dtype: np.dtype) -> np.ndarray:
    """A dense unitary matrix in O(n^2 log n), from Fourier or Hartley transforms and phases."""
    source, basis = _Source(np.random.default_rng(n), dtype), np.eye(n)
    for _ in range(3):
        fourier = np.fft.fft(basis * source.phases(n), norm="ortho")
        basis = fourier if dtype.kind == "c" else fourier.real - fourier.imag
    return basis


def _rotated(spectrum: _Maker) -> _Maker:
    """Turns a maker of eigenvalues `[batch, n]` into one of matrices Q diag(w) Q^H."""

    def make(source: _Source, batch: int, n: int) -> np.ndarray:
        if n <= _LARGEST_FRESH_BASIS:
            q = np.linalg.qr(source.gaussian(batch, n, n)).Q
            return _symmetrize(q * spectrum(source, batch, n)[:, None, :] @ q.mT.conj())
        # Reordering one matrix gives a solver different work, without another O(n^3) product.
        q = _shared_basis(n, source.dtype)
        a = _symmetrize(q * source.rng.permutation(spectrum(source, 1, n)[0]) @ q.T.conj())
        orders = (source.rng.permutation(n) for _ in range(batch))
        return np.stack([a[order].take(order, axis=1) for order in orders])

    return make


@_rotated
def _even(source: _Source, batch: int, n: int) -> np.ndarray:
    return np.linspace(1, source.eps, n) * source.signs(batch, n)


@_rotated
def _geometric(source: _Source, batch: int, n: int) -> np.ndarray:
    return np.geomspace(1, source.eps, n) * source.signs(batch, n)


def _small_quarter(size: float) -> _Maker:
    @_rotated
    def make(source: _Source, batch: int, n: int) -> np.ndarray:
        values = source.rng.uniform(0.1, 1, (batch, n))
        quarter = (n + 2) // 4
        spread = source.rng.uniform(0.5, 1.5, (batch, quarter))
        values[:, :quarter] = source.as_close_as(size) * spread
        return values * source.signs(batch, n)

    return make


@_rotated
def _clustered(source: _Source, batch: int, n: int) -> np.ndarray:
    spread = source.rng.uniform(-0.5, 0.5, (batch, n))
    return (-1.0) ** np.arange(n) + source.as_close_as(1e-5) * spread


@_rotated
def _repeated(source: _Source, batch: int, n: int) -> np.ndarray:
    # Below n = 32 there are fewer groups, so that eigenvalues still repeat.
    groups = min(16, max(1, n // 2))
    return source.rng.uniform(-1, 1, (batch, groups))[:, np.arange(n) % groups]


@_rotated
def _one_large(source: _Source, batch: int, n: int) -> np.ndarray:
    return np.tile(np.where(np.arange(n) == 0, 1, source.eps), (batch, 1))


def _optimizer_factor(source: _Source, batch: int, n: int) -> np.ndarray:
    x = source.gaussian(batch, n, 10) * (source.rng.random((batch, n, 1)) < 0.5)
    return _symmetrize(x @ x.mT.conj())


def _zero(source: _Source, batch: int, n: int) -> np.ndarray:
    return np.zeros((batch, n, n))


def _identity(source: _Source, batch: int, n: int) -> np.ndarray:
    return _from_diagonals(np.ones((batch, n)))


def _banded(width: int) -> _Maker:
    def make(source: _Source, batch: int, n: int) -> np.ndarray:
        distances = range(min(width + 1, n))
        return _from_diagonals(*(source.gaussian(batch, n - k) for k in distances))

    return make


def _wilkinson_blocks(source: _Source, batch: int, n: int, block: int) -> np.ndarray:
    """Wilkinson matrices of size `block`, weakly coupled. The phases leave the spectrum alone."""
    place = np.arange(n) % block
    diagonal = np.tile(abs(place - (block - 1) / 2), (batch, 1))
    couplings = np.where(place[1:] == 0, source.as_close_as(1e-4), 1)
    return _from_diagonals(diagonal, couplings * source.phases(batch, n - 1))


def _wilkinson(source: _Source, batch: int, n: int) -> np.ndarray:
    return _wilkinson_blocks(source, batch, n, block=n)


def _glued_wilkinson(source: _Source, batch: int, n: int) -> np.ndarray:
    return _wilkinson_blocks(source, batch, n, block=min(21, (n + 1) // 2))


def _sparse(source: _Source, batch: int, n: int) -> np.ndarray:
    """Zeros and ones: a few ones in a row, and about a quarter of the rows empty."""
    used = source.rng.random((batch, n, 1)) < 0.75
    ones = source.rng.random((batch, n, n), np.float32) < min(0.3, 2 / n)
    return ((ones | ones.mT) & used & used.mT).astype(np.float64)


def _scaled(make: _Maker, scale: float) -> _Maker:
    return lambda source, batch, n: make(source, batch, n) * scale


_UNSCALED: dict[str, _Maker] = {
    "dense": _dense,
    **{f"graded {c}": _graded(c, 1) for c in (2, 4, 12)},
    **{f"graded {c} reversed": _graded(c, -1) for c in (2, 4, 12)},
    "even": _even,
    "geometric": _geometric,
    "rank-deficient": _small_quarter(0),
    "near-rank": _small_quarter(1e-7),
    "clustered": _clustered,
    "repeated": _repeated,
    "one large": _one_large,
    "optimizer factor": _optimizer_factor,
    "zero": _zero,
    "identity": _identity,
    "diagonal": _banded(0),
    "banded": _banded(3),
    "wilkinson": _wilkinson,
    "glued wilkinson": _glued_wilkinson,
    "sparse": _sparse,
}
_ONLY_DOUBLE: dict[str, _Maker] = {
    "graded 30": _graded(30, 1),
    "graded 30 reversed": _graded(30, -1),
}


def _at_scales(unscaled: dict[str, _Maker], scales: dict[str, float]) -> dict[str, _Maker]:
    return unscaled | {
        f"{name} x {label}": _scaled(make, scale)
        for label, scale in scales.items()
        for name, make in unscaled.items()
    }


_SINGLE = _at_scales(_UNSCALED, _SINGLE_SCALES)
_DOUBLE = _at_scales(_UNSCALED | _ONLY_DOUBLE, _DOUBLE_SCALES)


def _own_makers(dtype: DTypeLike) -> dict[str, _Maker]:
    return _DOUBLE if np.dtype(dtype) in (np.float64, np.complex128) else _SINGLE


def names(dtype: DTypeLike) -> list[str]:
    """The families that suit the range of `dtype`."""
    return list(_own_makers(dtype))


def require(name: str, dtype: DTypeLike) -> None:
    if name not in ("mixed", *_SINGLE, *names(dtype)):
        raise ValueError(f"family is {name!r}, expected 'mixed' or one of {names(dtype)}")


def sample(
    name: str, batch: int, n: int, dtype: DTypeLike = np.float32, seed: int = 0
) -> np.ndarray:
    """`[batch, n, n]` matrices of one family, or for "mixed" of a family drawn for each."""
    require(name, dtype)
    rng = np.random.default_rng(seed)
    if name == "mixed":
        drawn = rng.integers(len(names(dtype)), size=batch)
        places = {family: np.flatnonzero(drawn == k) for k, family in enumerate(names(dtype))}
    else:
        places = {name: np.arange(batch)}
    return _fill(np.empty((batch, n, n), dtype), places, rng)


def one_of_each(
    families: Sequence[str], n: int, dtype: DTypeLike = np.float32, seed: int = 0
) -> np.ndarray:
    """A matrix of each family, in their order."""
    places = {family: np.array([k]) for k, family in enumerate(families)}
    return _fill(np.empty((len(families), n, n), dtype), places, np.random.default_rng(seed))


def _fill(matrices: np.ndarray, places: dict[str, np.ndarray], rng: Generator) -> np.ndarray:
    makers, n = _SINGLE | _DOUBLE, matrices.shape[-1]
    step = max(1, _ENTRIES_PER_JOB // n**2)
    jobs = [
        (family, indices[start : start + step])
        for family, indices in places.items()
        for start in range(0, len(indices), step)
    ]
    # A stream for each job keeps the result independent of how threads are scheduled.
    streams = rng.spawn(len(jobs))

    def fill(job: int) -> None:
        family, indices = jobs[job]
        matrices[indices] = makers[family](_Source(streams[job], matrices.dtype), len(indices), n)

    parallel_map(fill, range(len(jobs)))
    return matrices
