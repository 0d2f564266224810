"""A whole preview pass and a whole commit of a block, at Clover's size with random weights."""

import argparse
import functools
import itertools
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from benchmarks import machine, timing
from benchmarks.block_diffusion.rows import random_weights
from benchmarks.markdown import Table
from benchmarks.threads import parallel_map
from jax_ops.block_diffusion import expert_coreset
from jax_ops.nn import BlockDiffusionConfig, BlockDiffusionModel, BlockDiffusionState

# The sizes that it leaves out are Clover's by default.
CLOVER = BlockDiffusionConfig(
    vocab_size=248_320,
    mask_id=151_669,
    width=2048,
    layers=40,
    attention_layers=range(3, 40, 4),
    rotary_width=64,
    gated_attention=True,
    offset_norms=True,
    history_decay=False,
    dtype=jnp.bfloat16,
)
BLOCK, PROMPT, TOP_P = 32, 512, 0.9


def random_model(config: BlockDiffusionConfig) -> BlockDiffusionModel:
    """Drawn on the device a tensor at a time, since the whole leaves little room."""
    shapes, structure = jax.tree.flatten(
        jax.eval_shape(lambda: BlockDiffusionModel(config, rngs=nnx.Rngs(0)))
    )
    return jax.tree.unflatten(
        structure, [random_weights(i, x.shape, x.dtype) for i, x in enumerate(shapes)]
    )


def _pass(
    model: BlockDiffusionModel,
    state: BlockDiffusionState,
    ids: Array,
    commits: bool,
    **keywords: Any,
) -> Any:
    if commits:
        return model.commit(state, ids, **keywords)
    return model.preview(state, ids, top_p=TOP_P, **keywords)


def _experts_taken(
    model: BlockDiffusionModel, state: BlockDiffusionState, ids: Array, commits: bool
) -> Array:
    """By layer, how many experts some row takes."""
    config = model.config
    run = functools.partial(_pass, commits=commits, capture=range(config.layers))
    _, sown = nnx.capture(run, nnx.Intermediate)(model, state, ids)
    rows = jnp.stack(jax.tree.leaves(sown))[..., config.width :]
    logits = rows.reshape(config.layers, *ids.shape, config.experts)
    best, chosen = jax.lax.top_k(
        expert_coreset(logits, config.top_k, 1 if commits else TOP_P), config.top_k
    )
    is_taken = (chosen[..., None] == jnp.arange(config.experts)) & (best[..., None] > -1e29)
    return is_taken.any((1, 2, 3)).sum(1)


def touched_bytes(model: BlockDiffusionModel, taken: np.ndarray, commits: bool) -> int:
    """A commit needs no logits, and so neither the head nor the last layer's experts."""

    def size(*parts: Any) -> int:
        return sum(x.nbytes for x in jax.tree.leaves(parts))

    total = 0 if commits else size(model.head)
    for index, (layer, count) in enumerate(zip(model.layers, taken, strict=True)):
        if commits and index == len(taken) - 1:
            return total + size(layer.mixer)
        routed = size(layer.experts.gate, layer.experts.up, layer.experts.down)
        total += size(layer) - routed + routed // model.config.experts * int(count)
    return total


def measure(
    model: BlockDiffusionModel, batches: Sequence[int], seconds: float
) -> list[dict[str, Any]]:
    def empty_state(batch: int) -> BlockDiffusionState:
        return model.empty_state(batch, PROMPT + BLOCK)

    # Flattening a model takes milliseconds, which generate's loop pays only once.
    weights, structure = jax.tree.flatten(model)

    def compile_job(job: tuple[Any, int, bool]) -> tuple[Any, float]:
        function, batch, commits = job
        types = jax.eval_shape(lambda: (empty_state(batch), jnp.zeros((batch, BLOCK), jnp.int32)))
        start = time.perf_counter()
        program = jax.jit(
            lambda x, *rest: function(jax.tree.unflatten(structure, x), *rest, commits=commits)
        )
        return program.lower(weights, *types).compile(), time.perf_counter() - start

    # All compile at once, so each takes longer than it would alone.
    jobs = list(itertools.product((_pass, _experts_taken), batches, (False, True)))
    programs = dict(zip(jobs, parallel_map(compile_job, jobs), strict=True))
    rows = []
    for batch in batches:
        shape = (PROMPT // BLOCK + 1, batch, BLOCK)
        ids = np.random.default_rng(0).integers(model.config.vocab_size, size=shape, dtype=np.int32)
        *prompt, block = map(jax.device_put, ids)
        state = empty_state(batch)
        for part in prompt:
            state = programs[_pass, batch, True][0](weights, state, part)
        for name, commits in (("preview", False), ("commit", True)):
            program, compile_s = programs[_pass, batch, commits]
            taken = np.asarray(programs[_experts_taken, batch, commits][0](weights, state, block))
            rows.append(
                {
                    "pass": name,
                    "batch": batch,
                    "experts": float(taken.mean()),
                    "ms": timing.wall_ms(program, weights, state, block, seconds=seconds),
                    "floor_ms": machine.floor_us(touched_bytes(model, taken, commits)) / 1e3,
                    "compile_s": compile_s,
                }
            )
    return rows


def run(_: argparse.Namespace) -> dict[str, Any]:
    machine.require_gpu("clover")
    rows = measure(random_model(CLOVER), (1, 8), seconds=0.3)
    print("\nWall time of a pass over one block, beside that of reading the weights it touches.")
    columns = ("pass", "batch", "experts a layer", "ms", "floor, ms", "ratio", "compile, s")
    table = Table({name: max(len(name), 7) for name in columns})
    for row in rows:
        ms, floor_ms = row["ms"], row["floor_ms"]
        figures = (row["experts"], ms, floor_ms, ms / floor_ms, row["compile_s"])
        table.add(row["pass"], row["batch"], *(f"{x:.2f}" for x in figures))
    return {"rows": rows}
