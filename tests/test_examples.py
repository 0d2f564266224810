import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from safetensors.numpy import save_file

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


def run_low_rank(*options):
    command = [sys.executable, EXAMPLES / "low_rank.py", *options]
    return subprocess.run(command, text=True, capture_output=True)


def test_low_rank_finds_the_ranks_of_each_layer(tmp_path, rng):
    weights = {
        f"layers.{rank}.weight": rng.normal(size=(40, rank)) @ rng.normal(size=(rank, 30))
        for rank in (2, 5)
    }
    save_file(weights | {"embedding": rng.normal(size=(9, 9))}, tmp_path / "model.safetensors")
    output = run_low_rank("--model", tmp_path, "--error", "0.001").stdout
    assert (
        re.findall(r"(\d+) of (.*): ranks (\d+) to (\d+)", output)
        == [("2", "40 x 30", "2", "5")] * 2
    )


def test_low_rank_names_a_folder_with_no_weights(tmp_path):
    assert "has no safetensors file" in run_low_rank("--model", tmp_path).stderr
