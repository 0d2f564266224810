"""Four CPU devices on every machine, and the markers for tests that need more than that."""

import os

# These are read when JAX and NumPy load. pytest-xdist's workers share the GPU and the cores.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "2" if (os.cpu_count() or 1) >= 8 else "1")
# Each program runs once, so tuning its matrix products costs more than it saves.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")

import jax
import numpy as np
import pytest

from benchmarks.linalg import plans
from jax_ops import _extension

jax.config.update("jax_num_cpu_devices", 4)
pytest.register_assert_rewrite("tests.checks")


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="also test with large checkpoints")
    parser.addoption(
        "--full",
        action="store_true",
        help="add the slow tests and every variant of the contract's, and compile as users do",
    )
    parser.addoption("--every-variant", action="store_true", help="run all the contract's tests")
    parser.addoption("--card", choices=plans.CARDS, help="lower the GPU's limits to this card's")


def pytest_configure(config):
    # Most programs are tiny and run once, so optimizing them takes longer than it saves.
    if not config.getoption("--full"):
        jax.config.update("jax_disable_most_optimizations", True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _extension.cuda_devices():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("cuda_build") and _extension.native.cuda_version is None:
        pytest.skip("needs jax_ops built with CUDA")
    if item.get_closest_marker("large_download") and not item.config.getoption("--large"):
        pytest.skip("fetches a large checkpoint; pass --large")
    if item.get_closest_marker("slow") and not item.config.getoption("--full"):
        pytest.skip("takes about a minute on a CPU; pass --full")


@pytest.fixture(autouse=True)
def card_limits(pytestconfig):
    with plans.within_limits_of(pytestconfig.getoption("--card")):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
