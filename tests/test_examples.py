import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(("width", "cpu_has_kernel"), [(8, True), (48, False)])
def test_soap_learns_the_digits_and_says_what_ran(width, cpu_has_kernel):
    options = ["--steps", "300", "--layers", "2", "--width", str(width)]
    output = subprocess.check_output(
        [sys.executable, EXAMPLES / "train_soap.py", *options], text=True
    )
    scores = dict(re.findall(r"^(\S+) +([\d.]+)% +[\d.]+ ms$", output, re.MULTILINE))
    assert scores.keys() == {"jax_ops.eigh", "jnp.linalg.eigh"}
    assert min(map(float, scores.values())) > 88
    has_kernel = cpu_has_kernel or jax.default_backend() == "gpu"
    routes = re.findall(r"^jax_ops.eigh .*\) +float32 +(\S+ \S+)", output, re.MULTILINE)
    assert routes
    assert any(route.endswith("kernel") for route in routes) == has_kernel
