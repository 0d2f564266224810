"""Wall time of a call, and device time of its kernels."""

import collections
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

_FEWEST_CALLS = 3
_LONG_CALL_SECONDS = 0.5  # One such call is measure enough.


def wall_ms(f: Callable[..., Any], *args: Any, seconds: float) -> float:
    """The median time of a warm call and its wait, over as many calls as fill `seconds`."""
    jax.block_until_ready(f(*args))
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < _FEWEST_CALLS or time.perf_counter() < deadline:
        start = time.perf_counter()
        jax.block_until_ready(f(*args))
        times.append(time.perf_counter() - start)
        if times[0] > max(_LONG_CALL_SECONDS, seconds):
            break
    return 1e3 * statistics.median(times)


class KernelTime(NamedTuple):
    """A kernel's launches in one call, and their summed duration."""

    name: str
    launches: int
    ms: float


def launches(f: Callable[..., Any], *args: Any, calls: int) -> list[list[tuple[str, float]]]:
    """The symbol and milliseconds of every CUDA kernel, in each of some warm calls."""
    # Mosaic GPU needs packages that a CPU-only install lacks.
    from jax.experimental.mosaic.gpu.profiler import Cupti

    _, found = Cupti(finalize=False).measure(f, aggregate=False, iterations=calls)(*args)
    if found is None:
        raise RuntimeError("CUPTI recorded no kernels; is another profiler attached?")
    return [found] if calls == 1 else found


def kernel_times(f: Callable[..., Any], *args: Any) -> list[KernelTime]:
    """The CUDA kernels of a warm call in order of first launch, as medians over a few calls."""
    return summarize_launches(launches(f, *args, calls=_FEWEST_CALLS))


def device_us(f: Callable[..., Any], *args: Any) -> float:
    """The summed duration of a warm call's kernels. The profiler stays attached afterwards."""
    return 1e3 * sum(kernel.ms for kernel in kernel_times(f, *args))


def summarize_launches(calls: list[list[tuple[str, float]]]) -> list[KernelTime]:
    """Combines CUPTI's records, a list of (symbol, ms) for each call, by kernel."""
    counts = collections.Counter(symbol for symbol, _ in calls[0])
    return [
        KernelTime(
            _demangle(symbol),
            count,
            statistics.median(sum(ms for name, ms in call if name == symbol) for call in calls),
        )
        for symbol, count in counts.items()
    ]


def _demangle(symbol: str) -> str:
    if shutil.which("c++filt") is None:
        return symbol
    name = subprocess.check_output(["c++filt", "--no-params", symbol], text=True)
    return name.strip().replace("(anonymous namespace)::", "")
