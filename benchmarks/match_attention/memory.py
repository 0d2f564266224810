"""Device memory of a forward and backward pass over a 4K stereo pair at quarter resolution."""

import argparse
import dataclasses
from typing import Any

from benchmarks import machine
from benchmarks.markdown import Table
from benchmarks.match_attention.rows import SETTING, Row, program

ROWS = [Row(544, 960, 16, 1), Row(544, 960, 64, 1)]
_LEGEND = f"""
{SETTING} MB that the compiled forward and backward pass allocates.
Needed are the operands, results, cotangents and gradients."""


def _allocations(row: Row, implementation: Any) -> Any:
    function: Any = program(row.radius, implementation, backward=True)
    return function.lower(*row.types()).compile().memory_analysis()


def run(_: argparse.Namespace) -> dict[str, Any]:
    machine.require_gpu("match-attention-memory")
    print(_LEGEND)
    table = Table({"H x W, D, radius": -16, "needed": 6, "ours beyond": 11, "plain XLA beyond": 16})
    figures = []
    for row in ROWS:
        ours, xla = _allocations(row, "cuda"), _allocations(row, "xla")
        sizes = {
            "needed_bytes": ours.argument_size_in_bytes + ours.output_size_in_bytes,
            "ours_extra_bytes": ours.temp_size_in_bytes,
            "xla_extra_bytes": xla.temp_size_in_bytes,
        }
        table.add(row, *(f"{size / 1e6:.0f}" for size in sizes.values()))
        figures.append(dataclasses.asdict(row) | sizes)
    return {"rows": figures}
