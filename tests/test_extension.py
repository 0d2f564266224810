"""The package says what it can run here, and why not where it cannot."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

import jax_ops
from jax_ops import _extension


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done


def test_public_names():
    assert jax_ops.__all__ == [
        "KVCache",
        "accelerate",
        "block_diffusion",
        "cached_attention",
        "eigh",
        "eigvalsh",
        "explain",
        "match_attention",
        "matrix_function",
        "polar",
        "pyramid",
        "qr",
        "svd",
        "tree_eigh",
    ]


def test_report_of_what_is_usable():
    report = python("-m", "jax_ops").stdout
    assert "CPU kernels   usable" in report
    assert ("CUDA kernels  usable" in report) == bool(_extension.cuda_devices())


def test_without_the_extension_eigh_warns_and_still_works():
    script = (
        "import runpy, sys; sys.modules['jax_ops._native'] = None\n"
        "import jax_ops, numpy; print(jax_ops.eigvalsh(numpy.diag([2.0, 1.0])))\n"
        "runpy.run_module('jax_ops', run_name='__main__')"
    )
    done = python("-c", script)
    assert "[1. 2.]" in done.stdout
    assert "CUDA kernels  unusable: the extension failed to load" in done.stdout
    assert "RuntimeWarning: jax_ops.eigh falls back to plain XLA" in done.stderr
    assert "jax_ops._native" in done.stderr


@pytest.mark.parametrize(
    ("built_with", "driver", "capability", "cause"),
    [
        (None, 13000, "9.0", "built without CUDA"),
        (13000, 12080, "9.0", "driver supports CUDA 12, and the kernels need 13"),
        (13000, 13000, "7.5", "the card has compute capability 7.5"),
        (13010, 13000, "8.0", None),
        (13000, 13000, "12.0", None),
    ],
)
def test_what_keeps_cuda_from_running(monkeypatch, built_with, driver, capability, cause):
    native = SimpleNamespace(cuda_version=built_with, cuda_driver_version=lambda: driver)
    card = SimpleNamespace(compute_capability=capability, device_kind="card")
    monkeypatch.setattr(_extension, "native", native)
    monkeypatch.setattr(_extension, "cuda_devices", lambda: [card])
    reason = _extension.why_unusable("cuda")
    assert cause in reason if cause else reason is None
    assert _extension.why_unusable("cpu") is None
