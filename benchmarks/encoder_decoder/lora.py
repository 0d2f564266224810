"""The time and memory of a LoRA training step, in bfloat16 with random weights."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from benchmarks.encoder_decoder.table import abstract_model, ask_transformers, randomized
from benchmarks.encoder_decoder.workloads import LORA_RANK, TRAINED, Workload
from benchmarks.markdown import Table
from benchmarks.timing import wall_ms
from jax_ops import nn


def compile_step(workload: Workload) -> tuple[Any, tuple[Any, ...]]:
    """The step, and its arguments."""

    def adapted(model: Any) -> Any:
        targets = ("query", "value")
        nn.add_lora(model, rank=LORA_RANK, alpha=LORA_RANK, targets=targets, rngs=nnx.Rngs(0))
        return model

    model = randomized(jax.eval_shape(adapted, abstract_model(workload)))
    parts: Any = nnx.split(model, nnx.LoRAParam, ...)
    structure, adapters, frozen = parts
    optimizer = optax.adamw(1e-4)

    def loss_of(adapters: Any, frozen: Any, inputs: Any, mask: Any, labels: Any) -> jax.Array:
        model: Any = nnx.merge(structure, adapters, frozen)
        logits = model(inputs, jnp.roll(labels, 1, axis=1), mask)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(adapters: Any, state: Any, *rest: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(adapters, *rest)
        changes, state = optimizer.update(gradients, state, adapters)
        return optax.apply_updates(adapters, changes), state, loss

    batch = jax.device_put((*workload.inputs(), workload.labels()))
    arguments = (adapters, jax.jit(optimizer.init)(adapters), frozen, *batch)
    return jax.jit(step).lower(*arguments).compile(), arguments


def measure(workload: Workload) -> dict[str, float]:
    program, arguments = compile_step(workload)
    memory = program.memory_analysis()
    sizes = memory.argument_size_in_bytes, memory.temp_size_in_bytes, memory.output_size_in_bytes
    return {"ms": wall_ms(program, *arguments, seconds=0.5), "bytes": sum(sizes)}


def run(_: argparse.Namespace) -> dict[str, Any]:
    peer = ask_transformers("lora", list(TRAINED))
    print("\nWall time and peak memory of a step with AdamW.", peer["versions"])
    table = Table({"model": -13, "jax_ops ms": 10, "PEFT ms": 7, "jax_ops GB": 10, "PEFT GB": 7})
    rows = []
    for name, workload in TRAINED.items():
        both = measure(workload), peer["figures"].get(name)
        units = (("ms", 1), ("bytes", 1e9))
        table.add(
            name, *(f"{x[key] / unit:.1f}" if x else "-" for key, unit in units for x in both)
        )
        rows.append({"model": name, "ours": both[0], "peft": both[1]})
    return {"rows": rows, "peer": peer["versions"]}
