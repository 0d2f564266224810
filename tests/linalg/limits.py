"""The accuracy that the kernels promise on every matrix."""

import numpy as np

from benchmarks.linalg import rectangular
from benchmarks.linalg.accuracy import errors
from tests.checks import widened

# Bounds the float64 temporaries, since several test processes share one GPU.
_ENTRIES_AT_ONCE = 2**24


def _residual_limit(n):
    return 1 if n >= 128 else 6


def _frobenius_limit(n):
    return 80


def _factor_limit(a):
    size = max(a.shape[-2:])
    return 2 * size if size >= 128 else max(8 * size, 128)


def wrong_phases(v):
    """How many of each matrix's columns break the phase rule."""
    peaks = np.take_along_axis(v, abs(v).argmax(axis=-2, keepdims=True), axis=-2)
    return np.sum(~(peaks.real > 0) | (peaks.imag != 0), axis=(-2, -1))


def _assert_within(measures, names):
    """Lists the worst matrices for every `measure: (scores, limit)` at once."""
    faults = []
    for measure, (scores, limit) in measures.items():
        failed = np.flatnonzero(~(scores <= limit))
        worst = failed[np.argsort(scores[failed])[::-1][:8]]
        if failed.size:
            listed = ", ".join(
                f"{names[i] if i < len(names) else i}: {scores[i]:.3g}" for i in worst
            )
            faults.append(f"{measure} is above {limit} on {failed.size} matrices ({listed})")
    assert not faults, "\n".join(faults)


def assert_accurate(a, w, v, names=()):
    """Checks the errors, the order and the phases. `names` label the first matrices."""
    w, v, n = np.asarray(w), np.asarray(v), a.shape[-1]
    step = max(1, _ENTRIES_AT_ONCE // n**2)
    parts = [errors(*(x[i : i + step] for x in (a, w, v))) for i in range(0, len(a), step)]
    residual, orthogonality, frobenius, overlap = np.concatenate(parts, axis=1)
    measures = {
        "residual": (residual, _residual_limit(n)),
        "orthogonality": (orthogonality, 2 if n >= 128 else 6),
        "count of descents": (np.sum(w[:, 1:] < w[:, :-1], axis=-1), 0),
        "count of wrong phases": (wrong_phases(v), 0),
        "Frobenius residual": (frobenius, _frobenius_limit(n)),
        "Frobenius orthogonality": (overlap, _frobenius_limit(n)),
    }
    _assert_within(measures, names)


def assert_same_spectra(actual, expected, names=()):
    """Two answers that each meet a residual limit differ by at most twice that limit."""
    n, eps = expected.shape[-1], float(np.finfo(expected.dtype).eps)
    # Scaling keeps the squares of double-precision values in range.
    largest = np.maximum(abs(widened(expected)).max(-1, keepdims=True), np.finfo(np.float64).tiny)
    actual, expected = widened(actual) / largest, widened(expected) / largest

    def distance(order):
        size = np.linalg.norm(expected, order, axis=-1)
        difference = np.linalg.norm(actual - expected, order, axis=-1)
        return difference / np.maximum(eps * size, np.finfo(np.float64).tiny)

    measures = {
        "largest difference": (distance(np.inf) / n, 2 * _residual_limit(n)),
        "norm of the difference": (distance(2), 2 * _frobenius_limit(n)),
    }
    _assert_within(measures, names)


def assert_factors_accurate(a, factors, by_lapack, names=()):
    """Checks a QR or an SVD against the limits, and against LAPACK's in the same precision."""
    ours, theirs = (rectangular.errors(a, *map(np.asarray, x)) for x in (factors, by_lapack))
    measures = {}
    for name, scores, worst in zip(ours._fields, ours, np.max(theirs, axis=1), strict=True):
        measures[name] = (scores, _factor_limit(a))
        measures[f"{name} beside LAPACK's"] = (scores, 10 * max(worst, 1))
    _assert_within(measures, names)


def assert_singular_values(a, s, names=()):
    s = np.asarray(s)
    expected = np.linalg.svd(widened(a), compute_uv=False)
    unit = np.finfo(s.dtype).eps * np.maximum(expected[:, 0], np.finfo(np.float64).tiny)
    measures = {
        "error": (abs(s - expected).max(-1) / unit, _factor_limit(a)),
        "count of ascents": (np.sum(s[:, 1:] > s[:, :-1], axis=-1), 0),
        "count of negatives": (np.sum(s < 0, axis=-1), 0),
    }
    _assert_within(measures, names)
