"""Time against n, on both sides of each size at which the kernels may change."""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.stages import Compiled

from benchmarks import machine
from benchmarks.linalg.rows import Row, compile_rows
from benchmarks.markdown import Table
from benchmarks.timing import wall_ms

_LIMITS = [16, 48, *range(32, 1100, 32)]
_GPU_SIZES = [*range(2, 11), *(n for limit in _LIMITS for n in (limit, limit + 1)), 1100]
_CPU_SIZES = range(2, 11)
_SECONDS_PER_TIMING = 0.04
# cuSOLVER refuses a batch of millions, so the peer gets one in parts.
_LARGEST_PEER_BATCH = 2**18


def run(args: argparse.Namespace) -> dict[str, Any]:
    sizes, log_entries = (_GPU_SIZES, 24) if machine.on_gpu() else (_CPU_SIZES, 18)
    rows = [Row(max(8, 2**log_entries // n**2), n) for n in sorted(set(args.sizes or sizes))]
    programs = compile_rows(rows)

    batch_rule = f"batch max(8, 2^{log_entries} / n^2)"
    print(f"\nDense float32 matrices at {batch_rule}, in wall time.")
    print("The cliff measure is time(n) / time(n - 1), divided by (n / (n - 1))^3.")
    print("* marks a size for which jax_ops has no kernel on this device.")
    table = Table({"n": 6, "batch": 9, "ours ms": 8, "peer ms": 8, "ratio": 7, "cliff": 5})
    points: dict[int, dict[str, Any]] = {}
    for row in rows:
        a, n = row.matrices(), row.n
        ours = wall_ms(programs[row].ours, a, seconds=_SECONDS_PER_TIMING)
        peer = _peer_ms(programs[row].peer, a)
        step = cliff(n, ours, points[n - 1]["ours_ms"]) if n - 1 in points else None
        points[n] = {
            "n": n,
            "batch": row.batch,
            "ours_ms": ours,
            "peer_ms": peer,
            "ratio": peer / ours,
            "cliff": step,
            "uses_kernel": programs[row].uses_kernel,
        }
        table.add(
            n if points[n]["uses_kernel"] else f"* {n}",
            f"{row.batch:,}",
            f"{ours:.3f}",
            f"{peer:.3f}",
            f"{peer / ours:.2f}x",
            "" if step is None else f"{step:.2f}",
        )

    measured = list(points.values())
    slowest = min(measured, key=lambda point: point["ratio"])
    steepest = max((p for p in measured if p["cliff"]), key=lambda p: p["cliff"], default=None)
    print(f"\nWorst ratio: {slowest['ratio']:.2f}x at n = {slowest['n']}")
    if steepest:
        print(f"Worst cliff: {steepest['cliff']:.2f} at n = {steepest['n']}")
    if args.plot:
        plot(measured, f"{machine.describe()['device']}, float32, {batch_rule}", args.plot)
    return {"points": measured, "worst_ratio": slowest, "worst_cliff": steepest}


def _peer_ms(peer: Compiled, a: jax.Array) -> float:
    if len(a) <= _LARGEST_PEER_BATCH:
        return wall_ms(peer, a, seconds=_SECONDS_PER_TIMING)
    parts = [a[i : i + _LARGEST_PEER_BATCH] for i in range(0, len(a), _LARGEST_PEER_BATCH)]
    solve = jax.jit(jnp.linalg.eigh)
    return wall_ms(lambda: [solve(part) for part in parts], seconds=_SECONDS_PER_TIMING)


def cliff(n: int, ms: float, previous_ms: float) -> float:
    """The growth in time from n - 1 to n, relative to the growth of one matrix's work."""
    return ms / previous_ms / (n / (n - 1)) ** 3


def plot(points: list[dict[str, Any]], title: str, path: Path) -> None:
    # Only this option needs matplotlib.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5.5), layout="constrained")
    times, ratios = figure.subplots(2, sharex=True, height_ratios=[3, 2])
    sizes = [point["n"] for point in points]
    for key, label in (("ours_ms", "jax_ops.eigh"), ("peer_ms", "jnp.linalg.eigh")):
        times.loglog(sizes, [point[key] for point in points], ".-", label=label)
    times.set(title=title, ylabel="wall time of the batch (ms)")
    ratios.loglog(sizes, [point["ratio"] for point in points], ".-")
    ratios.set(xlabel="n", ylabel="times faster")
    style_axes(times, ratios)
    figure.savefig(path, dpi=130)


def style_axes(times: Any, ratios: Any) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    times.legend()
    ratios.axhline(1, color="gray", linestyle="--")
    ratios.set_xscale("log", base=2)
    for axes in (times, ratios):
        axes.grid(alpha=0.3)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter("{x:g}")
