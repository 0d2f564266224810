"""moe with its backward pass, as the number of experts grows."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks import machine, timing
from benchmarks.block_diffusion.rows import TOP_K, Sizes, random_weights
from benchmarks.markdown import Table
from jax_ops.block_diffusion import moe

ROWS = (16, 2048)


def measure(sizes: Sizes, experts: int, rows: tuple[int, int]) -> dict[str, Any]:
    def loss(operands: list[Array]) -> Array:
        x, logits, gate, up, down = operands
        return jnp.sum(moe(x, logits, gate, up, down, TOP_K).astype(jnp.float32) ** 2)

    inward, outward = (experts, sizes.width, sizes.hidden), (experts, sizes.hidden, sizes.width)
    shapes = (*rows, sizes.width), (*rows, experts), inward, inward, outward
    operands = [random_weights(i, shape, jnp.bfloat16) for i, shape in enumerate(shapes)]
    program = jax.jit(jax.value_and_grad(loss)).lower(operands).compile()
    memory: Any = program.memory_analysis()
    ms = timing.wall_ms(program, operands, seconds=0.2)
    return {"experts": experts, "ms": ms, "temporary_bytes": memory.temp_size_in_bytes}


def run(_: argparse.Namespace) -> dict[str, Any]:
    machine.require_gpu("moe-training")
    print("\nWall time of moe and all its gradients, on {} x {} rows in bfloat16.".format(*ROWS))
    table, rows = Table({"experts": 7, "ms": 7, "temporary GB": 12}), []
    for experts in (32, 256):
        rows.append(row := measure(Sizes(), experts, ROWS))
        table.add(experts, f"{row['ms']:.1f}", f"{row['temporary_bytes'] / 1e9:.1f}")
    return {"rows": rows}
