import contextlib

import jax
import pytest

from benchmarks.linalg import plans


@pytest.fixture(params=["this card", "L4"])
def each_card(request):
    """A card with little shared memory gives a block fewer warps, and never a second team."""
    jax.clear_caches()
    with plans.within_limits_of("L4") if request.param == "L4" else contextlib.nullcontext():
        yield
