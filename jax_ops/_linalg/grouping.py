"""Which sizes of matrix are worth padding to share a call."""

import math
from collections.abc import Mapping

# Smaller matrices have solvers of their own, which are far quicker and slightly more accurate.
_SMALLEST_PADDED = 9


def matrix_cost(n: int) -> float:
    """Roughly the microseconds that one more matrix adds to a call on a GPU."""
    return 30 * (n / 512) ** 2.4 * max(1, n / 512) ** 0.5


def _call_cost(count: int, n: int) -> float:
    """A call takes n dependent steps, however few its matrices."""
    return 100 + 2 * n + count * matrix_cost(n)


def padded_sizes(counts: Mapping[int, int]) -> dict[int, int]:
    """Maps each size, of which there are `counts[size]` matrices, to the size it is solved at."""
    sizes = sorted(n for n in counts if n >= _SMALLEST_PADDED)
    # For the first k sizes: their least cost, and where the last of their groups starts.
    best = [(0.0, 0)]
    for stop, n in enumerate(sizes, 1):
        count, least = 0, (math.inf, 0)
        for start in reversed(range(stop)):
            count += counts[sizes[start]]
            least = min(least, (best[start][0] + _call_cost(count, n), start))
        best.append(least)
    padded, stop = {n: n for n in counts}, len(sizes)
    while stop:
        start = best[stop][1]
        padded |= dict.fromkeys(sizes[start:stop], sizes[stop - 1])
        stop = start
    return padded
