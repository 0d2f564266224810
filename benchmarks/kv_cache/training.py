"""Attention of whole padded sequences: its time with the backward pass, and that pass's memory."""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import machine
from benchmarks.agreement import difference
from benchmarks.kv_cache.rows import normal
from benchmarks.markdown import Table
from benchmarks.threads import parallel_map
from benchmarks.timing import device_us
from jax_ops import KVCache, cached_attention

# Batch, length, heads and dim.
SHAPES = [(16, 1500, 20, 64), (32, 512, 12, 64), (4, 4096, 16, 128)]
LENGTHS = (1500, 15_000)
_MEMORY_BATCH, _MEMORY_HEADS = 2, 8


def ours(query: Array, key: Array, value: Array, lengths: Array, **options: Any) -> Array:
    visible = jnp.arange(key.shape[1]) < lengths[:, None]
    return cached_attention(query, KVCache.from_projected(key, value, visible), **options)


def cudnn(query: Array, key: Array, value: Array, lengths: Array, **options: Any) -> Array:
    return jax.nn.dot_product_attention(
        query, key, value, key_value_seq_lengths=lengths, implementation="cudnn", **options
    )


def forward(attention: Callable[..., Array], arrays: list[Array], lengths: Array) -> Any:
    return attention(*arrays[:3], lengths)


def with_backward(attention: Callable[..., Array], arrays: list[Array], lengths: Array) -> Any:
    out, pull_back = jax.vjp(lambda *xs: attention(*xs, lengths), *arrays[:3])
    return out, *pull_back(arrays[3])


def operands(shape: tuple[int, ...]) -> tuple[list[Array], Array]:
    """A query, key, value and cotangent. Up to a quarter of a sequence is padding."""
    lengths = np.linspace(0.75 * shape[1], shape[1], shape[0]).astype(np.int32)
    return [normal(seed, shape) for seed in range(4)], jax.device_put(lengths)


def run(_: argparse.Namespace) -> dict[str, Any]:
    machine.require_gpu("kv-cache-training")
    given = {shape: operands(shape) for shape in SHAPES}
    cases = list(itertools.product(SHAPES, (False, True), (forward, with_backward)))

    def compile_case(case: tuple[Any, ...]) -> list[Any]:
        shape, is_causal, passes = case
        routes = (functools.partial(route, is_causal=is_causal) for route in (ours, cudnn))
        return [
            jax.jit(functools.partial(passes, x)).lower(*given[shape]).compile() for x in routes
        ]

    print("\nDevice time in bfloat16. cuDNN is given key_value_seq_lengths.")
    table = Table(
        {"batch, length, heads, dim": -25, "causal": -6, "passes": -13, "jax_ops us": 10}
        | {"cuDNN us": 8, "jax_ops / cuDNN": 15, "difference": 10}
    )
    rows = []
    for case, programs in zip(cases, parallel_map(compile_case, cases), strict=True):
        shape, is_causal, passes = case
        us = [device_us(program, *given[shape]) for program in programs]
        # The last sequence has no padding, where cuDNN's gradients are undefined.
        error = difference(*(jax.tree.map(lambda x: x[-1], f(*given[shape])) for f in programs))
        times = f"{us[0]:.0f}", f"{us[1]:.0f}", f"{us[0] / us[1]:.2f}"
        labels = "yes" if is_causal else "no", passes.__name__.replace("_", " ")
        table.add(shape, *labels, *times, f"{error:.0e}")
        row = {"shape": shape, "is_causal": is_causal, "passes": passes.__name__}
        rows.append(row | {"ours_us": us[0], "cudnn_us": us[1], "difference": error})
    return {"rows": rows}


def temporary_bytes(dtype: str, bias: str, length: int) -> int:
    """What the compiled gradient needs beyond its operands and results."""

    def program(arrays: list[Array], lengths: Array, table: Array | None) -> Any:
        def attention(query: Array, key: Array, value: Array, trained: Any) -> Array:
            return ours(query, key, value, lengths, bias=table if trained is None else trained)

        trained = table if bias == "trained" else None
        return jax.vjp(attention, *arrays[:3], trained)[1](arrays[3])

    arrays = [jax.ShapeDtypeStruct((_MEMORY_BATCH, length, _MEMORY_HEADS, 64), dtype)] * 4
    table = None if bias == "none" else jax.ShapeDtypeStruct((_MEMORY_HEADS, length, length), dtype)
    lengths = jax.ShapeDtypeStruct((_MEMORY_BATCH,), jnp.int32)
    memory: Any = jax.jit(program).lower(arrays, lengths, table).compile().memory_analysis()
    return memory.temp_size_in_bytes


def run_memory(_: argparse.Namespace) -> dict[str, Any]:
    print(f"\nTemporary MB of the gradient, at batch {_MEMORY_BATCH} with {_MEMORY_HEADS} heads of")
    print("64. A bias is like T5's: one for each head, row and slot.")
    table = Table({"dtype": -8, "bias": -7} | {f"length {n:,}": 13 for n in LENGTHS} | {"ratio": 5})
    cases = list(
        itertools.product(("bfloat16", "float16", "float32"), ("none", "frozen", "trained"))
    )
    found = parallel_map(lambda case: [temporary_bytes(*case, n) for n in LENGTHS], cases)
    rows = []
    for (dtype, bias), (short, long) in zip(cases, found, strict=True):
        table.add(dtype, bias, f"{short / 1e6:.1f}", f"{long / 1e6:.1f}", f"{long / short:.1f}")
        rows.append({"dtype": dtype, "bias": bias, "bytes": [short, long]})
    return {"rows": rows}
