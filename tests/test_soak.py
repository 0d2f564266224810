"""Many mixed calls from several threads repeat their bits and leave nothing on the device."""

import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jax_ops
from tests.checks import assert_same_bits
from tests.contract.cases import gradient_of
from tests.contract.conftest import CASES

CALLS, THREADS = 10_000, 8


def programs(rng):
    """Each operator, each backward kernel, and sizes at which blocks wait for each other."""
    for case in CASES:
        function = functools.partial(case.function, implementation="cuda")
        gradient = gradient_of(function)
        yield function, case.operands(50)
        if case.name == "match_attention":
            # The key and value gradients are summed in any order, and promise no bits.
            yield (lambda *xs, gradient=gradient: gradient(*xs)[::3]), case.operands(50)
        elif len(case.targets) > 1:
            yield gradient, case.operands(50)

    for shape in [(500, 24, 24), (30, 100, 100), (6, 400, 400), (1, 1100, 1100)]:
        yield jax_ops.eigh, [rng.standard_normal(shape, np.float32)]
    yield jax_ops.eigh, [rng.standard_normal((2, 700, 1400), np.float32).view(np.complex64)]
    query, key = (rng.standard_normal((1, rows, 2, 64), np.float32) for rows in (1, 9000))
    yield jax_ops.cached_attention, [query, jax_ops.KVCache.from_projected(key, key)]


def bytes_in_use():
    gc.collect()
    return jax.devices()[0].memory_stats()["bytes_in_use"]


@pytest.mark.gpu
def test_mixed_calls_from_several_threads(rng):
    calls = [functools.partial(jax.jit(f), *jax.device_put(xs)) for f, xs in programs(rng)]
    with ThreadPoolExecutor(THREADS) as pool:
        first = list(pool.map(lambda call: jax.tree.map(np.array, call()), calls))
        before = bytes_in_use()
        picks = rng.integers(len(calls), size=CALLS)
        list(pool.map(lambda i: assert_same_bits(calls[i](), first[i]), picks))
    assert bytes_in_use() <= before
