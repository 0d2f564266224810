"""Which matrices the kernels take, and the workspace that they ask XLA for."""

import functools
import re

import jax
import numpy as np
import pytest
from jax import export, lax

import jax_ops
from benchmarks.linalg import families
from benchmarks.linalg.rows import DTYPES
from tests.checks import assert_same_bits, kernel_calls, lowered_for
from tests.linalg.limits import assert_accurate
from tests.linalg.routes import every_dtype

WORKSPACE_LIMIT = 2 * 10**9
cuda_eigh = functools.partial(jax_ops.eigh, implementation="cuda")


def calls(platform, function, shape, dtype=np.float32):
    return kernel_calls(lowered_for(platform, function, jax.ShapeDtypeStruct(shape, dtype)))


def workspace_bytes(function, batch, n, dtype=np.float32):
    (call,) = calls("cuda", function, (batch, n, n), dtype)
    return int(re.search(r"tensor<(\d+)xui8>", call)[1])


@pytest.mark.parametrize(
    ("platform", "dtype", "limit"),
    [
        *(("cpu", dtype, 8) for dtype in ("float32", "float64")),
        *(("cpu", dtype, 4) for dtype in ("complex64", "complex128")),
        *(
            pytest.param(
                "cuda", dtype, 8192 if "complex" in dtype else 16384, marks=pytest.mark.cuda_build
            )
            for dtype in (*DTYPES, "bfloat16", "float16")
        ),
    ],
)
def test_kernels_serve_sizes_up_to_their_limit(platform, dtype, limit):
    counts = [len(calls(platform, jax_ops.eigh, (n, n), dtype)) for n in (1, limit, limit + 1)]
    assert counts == [1, 1, 0]


@pytest.mark.cuda_build
@pytest.mark.parametrize(("n", "dtype"), [(8193, "complex64"), (16385, "float64")])
def test_cuda_names_what_it_cannot_solve(n, dtype):
    with pytest.raises(ValueError, match=f"n = {n}.*{dtype} kernels end at {n - 1}"):
        calls("cuda", cuda_eigh, (n, n), dtype)


@pytest.mark.cuda_build
def test_cuda_needs_a_known_size():
    a = jax.ShapeDtypeStruct(export.symbolic_shape("n, n"), np.float32)
    with pytest.raises(ValueError, match="symbolic size"):
        export.export(jax.jit(cuda_eigh), platforms=["cuda"])(a)


@pytest.mark.cuda_build
def test_eigvalsh_asks_for_no_eigenvectors():
    (call,) = calls("cuda", jax_ops.eigvalsh, (2, 100, 100))
    assert re.findall(r"tensor<([\dx]+)xf32>", call.split("->")[-1]) == ["2x100", "0"]


@pytest.mark.cuda_build
@pytest.mark.parametrize("function", [jax_ops.eigh, jax_ops.eigvalsh])
@pytest.mark.parametrize("n", [3, 48, 49, 512, 4096])
@every_dtype
def test_workspace_is_bounded_for_any_batch(function, n, dtype):
    assert workspace_bytes(function, 10**7, n, dtype) <= WORKSPACE_LIMIT


@pytest.mark.cuda_build
@pytest.mark.parametrize(
    ("dtype", "n", "bytes_per_entry"),
    [
        ("float32", 16384, 10),
        ("float64", 16384, 20),
        ("complex64", 8192, 16),
        ("complex128", 8192, 32),
    ],
)
def test_the_largest_matrices_are_solved_one_at_a_time(dtype, n, bytes_per_entry):
    assert workspace_bytes(jax_ops.eigh, 100, n, dtype) == pytest.approx(
        bytes_per_entry * n**2, rel=0.1
    )


@pytest.mark.cuda_build
def test_workspace_at_640_by_512_does_not_grow_with_the_batch():
    assert workspace_bytes(jax_ops.eigh, 6400, 512) == workspace_bytes(jax_ops.eigh, 640, 512)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [640, 6400])
def test_compiled_program_needs_no_memory_beyond_the_workspace(batch):
    a = jax.ShapeDtypeStruct((batch, 512, 512), np.float32)
    memory = jax.jit(cuda_eigh).lower(a).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= WORKSPACE_LIMIT


@pytest.mark.gpu
def test_workspace_in_a_loop():
    a = families.sample("mixed", 6, 70)
    w, v = jax.device_get(jax.jit(lambda xs: lax.map(cuda_eigh, xs, batch_size=2))(a))
    assert_accurate(a, w, v)


@pytest.mark.gpu
def test_workspace_for_a_symbolic_batch():
    allowed = [export.DisabledSafetyCheck.custom_call("jax_ops_eigh")]
    matrices = jax.ShapeDtypeStruct(export.symbolic_shape("batch, 70, 70"), np.float32)
    program = export.export(jax.jit(cuda_eigh), disabled_checks=allowed)(matrices)
    a = families.sample("mixed", 6, 70)
    assert_accurate(a, *program.call(a))


@pytest.mark.gpu
@pytest.mark.parametrize("n", [3, 20, 70, 512, 1100, 4200])
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_replay_from_a_command_buffer(n, dtype):
    """Capturing a handler fails if it allocates or waits, and replaying it if it keeps state."""
    captured = jax.jit(cuda_eigh, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    for seed in range(3):
        a = families.sample("dense", 4 if n < 2000 else 1, n, dtype, seed)
        assert_same_bits(captured(a), cuda_eigh(a))
