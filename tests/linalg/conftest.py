import jax
import pytest


@pytest.fixture(autouse=True)
def _keep_dtype(request):
    """A test that is parametrised by a `dtype` of double precision runs with it enabled."""
    dtype = getattr(request.node, "callspec", None) and request.node.callspec.params.get("dtype")
    if str(dtype) in ("float64", "complex128"):
        with jax.enable_x64(True):
            yield
    else:
        yield
