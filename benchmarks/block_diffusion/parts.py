"""The block-diffusion parts of the benchmark command."""

import argparse
from typing import Any

import jax

from benchmarks import machine, timing
from benchmarks.agreement import difference
from benchmarks.block_diffusion import whole
from benchmarks.block_diffusion.rows import ROWS, Row, Sizes
from benchmarks.markdown import Table


def _measure(row: Row) -> dict[str, Any]:
    ours, peer = jax.jit(row.ours), jax.jit(row.peer)
    results = ours(*row.arguments)
    moved = sum(x.nbytes for x in jax.tree.leaves((row.arguments, results))) - row.unread_bytes
    kernels = timing.kernel_times(ours, *row.arguments)
    return {
        "us": 1e3 * sum(kernel.ms for kernel in kernels),
        "peer_us": timing.device_us(peer, *row.arguments),
        "floor_us": machine.floor_us(moved),
        "difference": difference(results, peer(*row.arguments)),
        "kernels": [kernel._asdict() for kernel in kernels],
    }


def _run(_: argparse.Namespace) -> dict[str, Any]:
    machine.require_gpu("block-diffusion")
    table = Table(
        {
            "operator": -25,
            "ours, us": 8,
            "plain XLA, us": 13,
            "ratio": 5,
            "floor, us": 9,
            "difference": 10,
        }
    )
    report = {}
    for name, make in ROWS.items():
        report[name] = figures = _measure(make(Sizes()))
        us, peer_us = figures["us"], figures["peer_us"]
        cells = (f"{x:.1f}" for x in (us, peer_us, peer_us / us, figures["floor_us"]))
        table.add(name, *cells, f"{figures['difference']:.0e}")
    return report


PARTS = {"block-diffusion": _run, "clover": whole.run}
