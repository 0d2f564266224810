"""The time of a whole training step with AdamW, with SOAP, and with SOAP on JAX's solver."""

import argparse
import statistics
import time
from typing import Any

import jax
import numpy as np
import optax

import jax_ops
from benchmarks.markdown import Table
from benchmarks.optim import transformer
from benchmarks.threads import parallel_map

SIZE = transformer.Size(layers=12, width=768, vocabulary=50_304, length=1024, batch=16)
_REFRESH_EVERY = 10


def run(args: argparse.Namespace) -> dict[str, Any]:
    optimizers = {
        "AdamW": optax.adamw(1.0, weight_decay=0.1),
        "SOAP": jax_ops.optim.soap(1.0, weight_decay=0.1),
        "SOAP on JAX's solver": jax_ops.optim.soap(1.0, weight_decay=0.1, implementation="xla"),
    }
    params = transformer.init(SIZE)
    steps = parallel_map(lambda x: transformer.compile_step(x, SIZE, params), optimizers.values())
    rng = np.random.default_rng(0)

    print(f"\nWall time of a step on {SIZE}.")
    print(f"SOAP refreshes its bases in one step of {_REFRESH_EVERY}. The first is not timed.")
    table = Table({"optimizer": -20, "plain ms": 8, "refresh ms": 10, "mean ms": 8})
    rows = []
    for (name, optimizer), step in zip(optimizers.items(), steps, strict=True):
        carried, times = transformer.start(optimizer, params), []
        for _ in range(1 + _REFRESH_EVERY):
            drawn = rng.integers(
                SIZE.vocabulary, size=(SIZE.batch, SIZE.length + 1), dtype=np.int32
            )
            tokens = jax.block_until_ready(jax.device_put(drawn))
            start = time.perf_counter()
            carried = jax.block_until_ready(step(*carried, tokens, np.float32(1e-4)))
            times.append(1e3 * (time.perf_counter() - start))
        figures = {
            "plain_ms": statistics.median(times[1:-1]),
            "refresh_ms": times[-1],
            "mean_ms": statistics.mean(times[1:]),
        }
        table.add(name, *(f"{x:.1f}" for x in figures.values()))
        rows.append({"name": name} | figures)
    return {"rows": rows}
