import jax
import pytest

from benchmarks.linalg import plans


@pytest.fixture(params=[None, "L4"], ids=["this card", "L4"])
def each_card(request):
    """A card with little shared memory gives a block fewer warps, and never a second team."""
    jax.clear_caches()
    with plans.within_limits_of(request.param):
        yield
