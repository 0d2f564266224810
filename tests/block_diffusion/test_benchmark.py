"""The benchmark's peers compute what the operators do."""

import jax
import pytest

from benchmarks.agreement import difference
from benchmarks.block_diffusion.rows import ROWS, Sizes

SMALL = Sizes(key_heads=1, value_heads=2, head_width=4, experts=20, width=8, hidden=4, vocab=50)


@pytest.mark.parametrize("name", [name for name in ROWS if "batch" not in name])
def test_peer_agrees(name):
    row = ROWS[name](SMALL)
    results = [jax.jit(function)(*row.arguments) for function in (row.ours, row.peer)]
    assert difference(*results) < (2**-5 if "bfloat16" in name else 1e-4)
