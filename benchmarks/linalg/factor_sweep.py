"""QR's and the SVD's time against n, on both sides of each size at which the kernels change."""

import argparse
import itertools
from pathlib import Path
from typing import Any

import jax

from benchmarks import machine
from benchmarks.linalg.factors import OF_JAX, OURS, Shape
from benchmarks.linalg.sweep import cliff, style_axes
from benchmarks.markdown import Table
from benchmarks.threads import parallel_map
from benchmarks.timing import wall_ms

_LIMITS = (4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024)
_SIZES = [2, 3, *(n for limit in _LIMITS for n in (limit, limit + 1))]
_SECONDS = 0.02


def _batches(n: int) -> dict[str, int]:
    """JAX's solvers would take minutes on the batches that fill the device."""
    full, compared = (24, 18) if machine.on_gpu() else (8, 6)
    return {"full": max(8, 2**full // n**2), "batch": max(4, 2**compared // n**2), "single": 1}


def run(args: argparse.Namespace) -> dict[str, Any]:
    sizes = sorted(set(args.sizes or _SIZES))
    jobs = [
        (function, Shape(batch, n, n))
        for name, n in itertools.product(OURS, sizes)
        for kind, batch in _batches(n).items()
        for function in ([OURS[name]] if kind == "full" else [OURS[name], OF_JAX[name]])
    ]

    def compile_job(job: tuple[Any, Shape]) -> Any:
        return jax.jit(job[0]).lower(jax.ShapeDtypeStruct(job[1][:3], job[1].dtype)).compile()

    programs = dict(zip(jobs, parallel_map(compile_job, jobs), strict=True))

    def ms(function: Any, batch: int, n: int) -> float:
        shape = Shape(batch, n, n)
        return wall_ms(programs[function, shape], shape.matrices(), seconds=_SECONDS)

    print("\nWall time on square Gaussian float32 matrices. The ratios are to jnp.linalg.")
    print("The cliff measure is time(n) / time(n - 1), divided by (n / (n - 1))^3.")
    report: dict[str, Any] = {}
    for name in OURS:
        table = Table(
            {f"{name}, n": 6, "full batch": 10, "ours ms": 8, "cliff": 5}
            | {"batch": 7, "its ratio": 9, "ratio for one": 13}
        )
        points: dict[int, dict[str, Any]] = {}
        for n in sizes:
            batches = _batches(n)
            ours = {kind: ms(OURS[name], batch, n) for kind, batch in batches.items()}
            ratios = {x: ms(OF_JAX[name], batches[x], n) / ours[x] for x in ("batch", "single")}
            before = points.get(n - 1)
            step = cliff(n, ours["full"], before["ours_ms"]["full"]) if before else None
            points[n] = {
                "n": n,
                "batches": batches,
                "ours_ms": ours,
                "ratios": ratios,
                "cliff": step,
            }
            table.add(
                n,
                f"{batches['full']:,}",
                f"{ours['full']:.3f}",
                "" if step is None else f"{step:.2f}",
                f"{batches['batch']:,}",
                *(f"{x:.2f}x" for x in ratios.values()),
            )
        report[name] = list(points.values())
    if args.plot:
        plot(report, f"{machine.describe()['device']}, float32", args.plot)
    return report


def plot(report: dict[str, list[dict[str, Any]]], title: str, path: Path) -> None:
    # Only this option needs matplotlib.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5.5), layout="constrained")
    times, ratios = figure.subplots(2, sharex=True)
    for color, (name, points) in zip(("C0", "C1"), report.items(), strict=True):
        sizes = [point["n"] for point in points]
        times.loglog(sizes, [p["ours_ms"]["full"] for p in points], f"{color}.-", label=name)
        for kind, line, label in (("batch", "-", "a batch"), ("single", ":", "one matrix")):
            values = [point["ratios"][kind] for point in points]
            ratios.loglog(sizes, values, f"{color}.{line}", label=f"{name}, {label}")
    times.set(title=title, ylabel="our time for a full batch (ms)")
    ratios.set(xlabel="n", ylabel="times faster than jnp.linalg")
    ratios.legend(fontsize="small", ncols=2)
    style_axes(times, ratios)
    figure.savefig(path, dpi=130)
