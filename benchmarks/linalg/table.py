"""The main table: time and accuracy of `jax_ops.eigh` beside `jnp.linalg.eigh`."""

import argparse
import dataclasses
import itertools
import statistics
from typing import Any

import jax
import numpy as np

from benchmarks import machine
from benchmarks.linalg.accuracy import compile_errors, errors
from benchmarks.linalg.rows import DTYPES, Programs, Row, compile_rows
from benchmarks.markdown import Table
from benchmarks.threads import parallel_map
from benchmarks.timing import wall_ms

# The shapes of GPU MODE's public eigh benchmark.
BENCHMARK_ROWS = [
    Row(20, 32),
    Row(40, 176),
    Row(40, 352),
    *(Row(640, 512, f) for f in ("graded 2", "mixed", "rank-deficient", "clustered", "even")),
    *(Row(60, 1024, f) for f in ("graded 2", "mixed", "near-rank", "geometric")),
    Row(8, 2048),
]
_GPU_ROWS = [
    *BENCHMARK_ROWS,
    Row(1_048_576, 3),
    Row(262_144, 8),
    Row(65_536, 16),
    Row(16_384, 32),
    Row(4096, 64),
    Row(1024, 128),
    Row(512, 256),
    Row(8, 512),
    Row(1, 512),
    Row(1, 1024),
    Row(1, 2048),
    Row(1, 4096),
    Row(640, 512, function="eigvalsh"),
]
_BATCHED_SHAPES = [(4096, 64), (1024, 128), (256, 256), (128, 512), (16, 1024)]
_DTYPE_SHAPES = [
    (262_144, 3),
    (16_384, 16),
    *_BATCHED_SHAPES,
    (1, 256),
    (1, 1024),
    (1, 2048),
    (1, 4096),
]
_LARGE_ROWS = [
    *(Row(1, n) for n in (4608, 6144, 8192, 16_384)),
    *(Row(1, 8192, dtype=dtype) for dtype in DTYPES[1:]),
]
# The CPU kernel ends at n = 8.
_CPU_ROWS = [
    Row(262_144, 3),
    Row(32_768, 8),
    Row(262_144, 3, dtype="float64"),
    Row(262_144, 3, function="eigvalsh"),
]
_SECONDS_PER_TIMING = 0.1
_LEGEND = """
Median wall time of a warm jitted call, with the input on the device. The peer is jnp.linalg.
Errors are the worst of the batch: residual / orthogonality in n eps, then both as Frobenius norms
in eps. Means are geometric.
* marks a row for which jax_ops has no kernel on this device."""


def run(args: argparse.Namespace) -> dict[str, Any]:
    results, table = _tabulate(args.rows or (_GPU_ROWS if machine.on_gpu() else _CPU_ROWS))
    report: dict[str, Any] = {"rows": list(results.values())}
    if results.keys() >= set(BENCHMARK_ROWS):
        shapes = itertools.groupby(BENCHMARK_ROWS, lambda row: (row.batch, row.n))
        of_rows = _geometric_means([results[row] for row in BENCHMARK_ROWS])
        each = [_geometric_means([results[row] for row in rows]) for _, rows in shapes]
        of_shapes = _geometric_means(each)
        table.add(f"**mean of the first {len(BENCHMARK_ROWS)}**", *_times(of_rows), "", "", "")
        table.add(f"**mean of their {len(each)} shapes**", *_times(of_shapes), "", "", "")
        report |= {"geometric_mean": of_rows, "geometric_mean_of_shapes": of_shapes}
    return report


def run_dtypes(args: argparse.Namespace) -> dict[str, Any]:
    machine.require_gpu("eigh-dtypes")
    rows = [Row(*shape, dtype=dtype) for dtype in DTYPES for shape in _DTYPE_SHAPES]
    results, means = _tabulate(args.rows or rows)[0], {}
    for dtype in DTYPES:
        batched = [Row(*shape, dtype=dtype) for shape in _BATCHED_SHAPES]
        if results.keys() >= set(batched):
            means[dtype] = _geometric_means([results[row] for row in batched])
    table = _by_dtype(results)
    if means:
        table.add("**mean of the batches from n = 64**", *(_brief(means.get(x)) for x in DTYPES))
    return {"rows": list(results.values()), "geometric_means": means}


def run_large(args: argparse.Namespace) -> dict[str, Any]:
    machine.require_gpu("eigh-large")
    results, _ = _tabulate(args.rows or _LARGE_ROWS)
    _by_dtype(results)
    return {"rows": list(results.values())}


def _by_dtype(results: dict[Row, dict[str, Any]]) -> Table:
    print("\nOur wall time in ms, and in brackets how many times faster that is than the peer.")
    table = Table({"batch x n": -35} | dict.fromkeys(DTYPES, 13))
    for row in dict.fromkeys(dataclasses.replace(x, dtype=DTYPES[0]) for x in results):
        table.add(row, *(_brief(results.get(dataclasses.replace(row, dtype=x))) for x in DTYPES))
    return table


def _brief(result: dict[str, Any] | None) -> str:
    return f"{result['ours_ms']:.2f} ({result['ratio']:.1f})" if result else ""


def _times(result: dict[str, Any]) -> list[str]:
    return [f"{result['ours_ms']:.3f}", f"{result['peer_ms']:.3f}", f"{result['ratio']:.2f}x"]


def _tabulate(rows: list[Row]) -> tuple[dict[Row, dict[str, Any]], Table]:
    programs = compile_rows(rows)
    parallel_map(compile_errors, {row.input_type for row in rows if row.function == "eigh"})

    print(_LEGEND)
    table = Table(
        {"batch x n": -32, "ours ms": 8, "peer ms": 8, "ratio": 7}
        | {"our errors": 27, "peer's errors": 29, "workspace MB": 12}
    )
    results = {}
    for row in rows:
        results[row] = result = _measure(row, programs[row])
        table.add(
            f"{row}{'' if result['uses_kernel'] else ' *'}",
            *_times(result),
            _format_errors(result.get("ours_errors")),
            _format_errors(result.get("peer_errors")),
            f"{result['workspace_bytes'] / 1e6:.1f}",
        )
    return results, table


def _geometric_means(results: list[dict[str, Any]]) -> dict[str, float]:
    return {
        key: statistics.geometric_mean(result[key] for result in results)
        for key in ("ours_ms", "peer_ms", "ratio")
    }


def _measure(row: Row, programs: Programs) -> dict[str, Any]:
    a = row.matrices()
    result = dataclasses.asdict(row)
    with jax.enable_x64(row.needs_x64):
        for side, program in programs._asdict().items():
            result[f"{side}_ms"] = wall_ms(program, a, seconds=_SECONDS_PER_TIMING)
            if row.function == "eigh":
                found = errors(a, *program(a))._asdict()
                result[f"{side}_errors"] = {name: _worst(x) for name, x in found.items()}
    memory: Any = programs.ours.memory_analysis()
    return result | {
        "ratio": result["peer_ms"] / result["ours_ms"],
        "workspace_bytes": memory.temp_size_in_bytes,
        "uses_kernel": programs.uses_kernel,
    }


def _worst(figures: np.ndarray) -> float | None:
    """None if any matrix failed outright, since JSON has no NaN."""
    return float(figures.max()) if np.isfinite(figures).all() else None


def _format_errors(worst: dict[str, float | None] | None) -> str:
    if worst is None:
        return ""
    return " / ".join("NaN" if x is None else f"{x:.{2 if x < 1 else 3}g}" for x in worst.values())
