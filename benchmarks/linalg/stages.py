"""Device time of each stage of the solver, beside the least that the stage could take."""

import argparse
import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import machine
from benchmarks.linalg.rows import Row, compile_rows
from benchmarks.markdown import Table
from benchmarks.timing import KernelTime, kernel_times


class _Work(NamedTuple):
    """What one matrix needs of a stage, with eigenvectors and no deflation."""

    words: float  # read or written once, in units of n^2
    flops: float  # in units of n^3
    peak_flops: float = machine.FLOAT32_FLOPS


# A float32 product takes three float16 products on tensor cores.
_PRODUCT_FLOPS = machine.FLOAT16_FLOPS / 3

# A kernel belongs to the stage that its qualified name mentions first.
_STAGES = {
    "load": _Work(words=1.5, flops=0),
    "reduction": _Work(words=1, flops=4 / 3),
    "tridiagonal": _Work(words=1, flops=4 / 3, peak_flops=_PRODUCT_FLOPS),
    "back_transform": _Work(words=2.5, flops=2, peak_flops=_PRODUCT_FLOPS),
    "finish": _Work(words=2, flops=0),
}
_OTHER = "other"
_ROWS = [Row(640, 512), Row(60, 1024), Row(8, 2048), Row(1, 4096)]


def run(args: argparse.Namespace) -> dict[str, Any]:
    machine.require_gpu("eigh-stages")
    print(f"\nDevice time, from CUPTI. Floors are those of an {machine.FLOOR_CARD}: the larger of")
    print("moving a stage's data once and doing its arithmetic, without deflation, at the peak.")
    results = {}
    for row, programs in compile_rows(args.rows or _ROWS).items():
        with jax.enable_x64(row.needs_x64):
            stages = by_stage(row, kernel_times(programs.ours, row.matrices()))
        _print(row, stages)
        results[row] = stages
    print_summary(results)
    return {"rows": [dataclasses.asdict(row) | {"stages": x} for row, x in results.items()]}


def by_stage(row: Row, kernels: list[KernelTime]) -> dict[str, dict[str, Any]]:
    """The time, floor and kernels of each stage that launched any."""
    stages = {}
    for stage in (*_STAGES, _OTHER):
        if own := [kernel for kernel in kernels if _stage_of(kernel.name) == stage]:
            # Where the back-transform writes the vectors itself, only the values are left to sort.
            is_slight = stage == "finish" and not any("Write" in kernel.name for kernel in own)
            stages[stage] = {
                "ms": sum(kernel.ms for kernel in own),
                "floor_ms": None if is_slight else _floor_ms(row, stage),
                "kernels": [kernel._asdict() for kernel in own],
            }
    return stages


def _stage_of(kernel_name: str) -> str:
    # Without case and underscores, back_transform:: and BackTransform are one name.
    name = kernel_name.lower().replace("_", "")
    places = {stage: name.find(stage.replace("_", "")) for stage in _STAGES}
    return min((s for s in places if places[s] >= 0), key=places.__getitem__, default=_OTHER)


def _floor_ms(row: Row, stage: str) -> float | None:
    if stage == _OTHER or (row.function, row.dtype) != ("eigh", "float32"):
        return None
    words, flops, peak_flops = _STAGES[stage]
    entries = row.batch * row.n**2
    moved_bytes = words * entries * np.dtype(row.dtype).itemsize
    return machine.floor_ms(moved_bytes, flops * entries * row.n, peak_flops)


def _print(row: Row, stages: dict[str, dict[str, Any]]) -> None:
    table = Table({str(row): -60, "launches": 8, "ms": 8, "floor ms": 8})
    for name, stage in stages.items():
        floor = "" if stage["floor_ms"] is None else f"{stage['floor_ms']:.3f}"
        launches = sum(kernel["launches"] for kernel in stage["kernels"])
        table.add(name, launches, f"{stage['ms']:.3f}", floor)
        for kernel in stage["kernels"]:
            short_name = kernel["name"].replace("jax_ops::", "").replace("linalg::", "")
            table.add(f"  {short_name:.58}", kernel["launches"], f"{kernel['ms']:.3f}", "")
    table.add("total", "", f"{sum(stage['ms'] for stage in stages.values()):.3f}", "")


def print_summary(results: dict[Row, dict[str, dict[str, Any]]]) -> None:
    def cell(stages: list[dict[str, Any]]) -> str:
        ms, floor = (sum(stage[key] or 0 for stage in stages) for key in ("ms", "floor_ms"))
        return f"{ms:.2f}" * bool(stages) + f" ({floor:.2f})" * bool(floor)

    table = Table({"stage, ms (floor)": -17} | {str(row): 20 for row in results})
    for name in (*_STAGES, _OTHER):
        if any(name in stages for stages in results.values()):
            table.add(name, *(cell([x[name]] if name in x else []) for x in results.values()))
    table.add("total", *(cell(list(stages.values())) for stages in results.values()))
