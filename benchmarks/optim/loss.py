"""Held-out loss against wall time, for SOAP and AdamW at each of a few learning rates."""

import argparse
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jax_ops
from benchmarks import machine
from benchmarks.markdown import Table
from benchmarks.optim import transformer
from benchmarks.threads import parallel_map

SIZE = transformer.Size(layers=6, width=384, vocabulary=256, length=256, batch=128)
RATES = {"AdamW": (1e-3, 2e-3, 4e-3), "SOAP": (2e-3, 4e-3, 8e-3)}
_WARM_UP = 0.1  # Of the time. The rate then falls linearly to zero.
_STEPS_AT_ONCE = 10
_EVALUATIONS = 20
_HELD_OUT_BATCHES = 4


def run(args: argparse.Namespace) -> dict[str, Any]:
    train, held_out = _read(args.text)
    optimizers = {
        "AdamW": optax.adamw(1.0, b2=0.95, weight_decay=0.1),
        "SOAP": jax_ops.optim.soap(1.0, weight_decay=0.1),
    }
    params = transformer.init(SIZE)
    steps = parallel_map(lambda x: transformer.compile_step(x, SIZE, params), optimizers.values())

    print(f"\n{args.seconds} s of training each, on {SIZE}. Evaluation is off the clock.")
    table = Table({"optimizer": -9, "rate": 6, "steps": 6, "held-out loss": 13})
    runs = []
    for (name, optimizer), step in zip(optimizers.items(), steps, strict=True):
        first = jax.device_get(transformer.start(optimizer, params))
        for rate in RATES[name]:
            curve = _train(step, jax.device_put(first), rate, args.seconds, train, held_out)
            table.add(name, rate, curve[-1]["steps"], f"{curve[-1]['loss']:.4f}")
            runs.append({"name": name, "rate": rate, "curve": curve})
    if args.loss_plot:
        plot(runs, f"{machine.describe()['device']}, {args.text.name}", args.loss_plot)
    return {"runs": runs}


def _read(path: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Shuffled rows of bytes to learn from, and batches of others."""
    if path is None:
        raise SystemExit("soap-loss needs --text FILE")
    text, length = np.fromfile(path, np.uint8), SIZE.length + 1
    rows = np.random.default_rng(0).permutation(
        text[: len(text) // length * length].reshape(-1, length)
    )
    held = _HELD_OUT_BATCHES * SIZE.batch
    if len(rows) < 2 * held:
        raise SystemExit(f"{path} has {len(text):,} bytes, and needs {2 * held * length:,}")
    return rows[held:].astype(np.int32), rows[:held].astype(np.int32).reshape(
        -1, SIZE.batch, length
    )


_loss = jax.jit(transformer.loss)


def _train(
    step: Any, carried: Any, peak: float, seconds: float, train: np.ndarray, held_out: np.ndarray
) -> list[dict[str, float]]:
    """The schedule follows the clock, so that a slower optimizer gets fewer steps."""
    curve: list[dict[str, float]] = []
    steps, elapsed = 0, 0.0
    # A program's first run loads its kernels.
    jax.block_until_ready(
        step(*jax.device_put(jax.device_get(carried)), held_out[0], np.float32(0))
    )
    while elapsed < seconds:
        start = time.perf_counter()
        for _ in range(_STEPS_AT_ONCE):
            done = (elapsed + time.perf_counter() - start) / seconds
            rate = peak * max(min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP)), 0)
            picks = np.arange(steps * SIZE.batch, (steps + 1) * SIZE.batch)
            carried = step(*carried, train.take(picks, axis=0, mode="wrap"), np.float32(rate))
            steps += 1
        jax.block_until_ready(carried)
        elapsed += time.perf_counter() - start
        if elapsed >= seconds * min((len(curve) + 1) / _EVALUATIONS, 1):
            loss = float(np.mean([_loss(carried[0], tokens) for tokens in held_out]))
            curve.append({"seconds": elapsed, "steps": steps, "loss": loss})
    return curve


def plot(runs: list[dict[str, Any]], title: str, path: Path) -> None:
    # Only this option needs matplotlib.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(dict.fromkeys(run["name"] for run in runs)):
        own = [run for run in runs if run["name"] == name]
        best = min(own, key=lambda run: np.nan_to_num(run["curve"][-1]["loss"], nan=np.inf))
        for run in own:
            style = {"label": f"{name}, rate {run['rate']}"} if run is best else {"alpha": 0.2}
            points = ([point[key] for point in run["curve"]] for key in ("seconds", "loss"))
            axes.plot(*points, color=f"C{index}", **style)
    axes.set(title=title, xlabel="wall time of training (s)", ylabel="held-out loss (nats a byte)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=130)
