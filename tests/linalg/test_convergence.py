"""A matrix on which an iteration gives up becomes NaN, and the others are solved."""

import jax
import numpy as np
import pytest

import jax_ops
from benchmarks.linalg import families, plans
from tests.linalg.routes import every_dtype, on_gpu


def assert_every_second_fails(hard, batch, implementation):
    """A diagonal matrix takes no iteration."""
    n = len(hard)
    a = np.stack([np.diag(np.arange(n)).astype(hard.dtype), hard])[np.arange(batch) % 2]
    with plans.limited_iterations(1):
        w, v = jax.device_get(jax_ops.eigh(a, implementation=implementation))
    assert np.isnan(w[1::2]).all()
    assert np.isnan(v[1::2]).all()
    assert (w[::2] == np.arange(n)).all()
    assert (v[::2] == np.eye(n)).all()
    assert np.isfinite(jax_ops.eigh(a, implementation=implementation)[1]).all()


@every_dtype
@pytest.mark.parametrize(
    ("batch", "n", "implementation"),
    [(4, 4, None), on_gpu(4, 20, "cuda"), on_gpu(2000, 20, "cuda"), on_gpu(4, 128, "cuda")],
    ids=["a thread", "a block", "a group of lanes", "the leaves"],
)
def test_too_few_sweeps(dtype, batch, n, implementation):
    assert_every_second_fails(families.sample("dense", 1, n, dtype)[0], batch, implementation)


@pytest.mark.gpu
@every_dtype
@pytest.mark.parametrize("batch", [4, 200], ids=["a warp a root", "a thread a root"])
def test_too_few_steps_for_a_secular_equation(dtype, batch):
    # The only coupling is where the matrix is first torn, so the leaves are diagonal.
    hard = np.diag(np.arange(128)).astype(dtype)
    hard[63, 64] = hard[64, 63] = 0.7
    assert_every_second_fails(hard, batch, "cuda")
