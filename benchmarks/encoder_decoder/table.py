"""The table of `generate` times, in bfloat16 with random weights."""

import argparse
import importlib.util
import json
import subprocess
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from benchmarks.encoder_decoder.copied import WithCopiedCaches
from benchmarks.encoder_decoder.copies import copies_in_loops
from benchmarks.encoder_decoder.workloads import WORKLOADS, Workload
from benchmarks.markdown import Table
from benchmarks.timing import wall_ms
from jax_ops import nn
from jax_ops.nn._models.architectures import ARCHITECTURES

_SECONDS = 1
_POOL_SIZE = 2**22


def abstract_model(workload: Workload, dtype: DTypeLike = jnp.bfloat16) -> Any:
    build = ARCHITECTURES[workload.config["model_type"]].build
    return nnx.eval_shape(
        lambda: build(workload.config, dtype=dtype, param_dtype=dtype, rngs=nnx.Rngs(0))
    )


def randomized(model: Any) -> Any:
    """Unit norms, and every other weight a stretch of one pool of noise, in a buffer of its own."""
    rng = np.random.default_rng(0)
    pool = (0.02 * rng.standard_normal(_POOL_SIZE, np.float32)).astype(model.dtype)

    def draw(path: jax.tree_util.KeyPath, like: jax.ShapeDtypeStruct) -> jax.Array:
        if "scale" in jax.tree_util.keystr(path):
            return jax.device_put(np.ones(like.shape, like.dtype))
        return jax.device_put(np.resize(pool[rng.integers(_POOL_SIZE // 2) :], like.shape))

    return jax.tree.map_with_path(draw, model)


def compile_generate(model: Any, workload: Workload) -> jax.stages.Compiled:
    def search(model: Any, inputs: jax.Array, mask: jax.Array | None) -> Any:
        return nn.generate(model, inputs, mask, **workload.settings())

    return jax.jit(search).lower(model, *workload.inputs()).compile()


def cache_copies(program: jax.stages.Compiled, workload: Workload) -> list[str]:
    """The instructions of a step that write all of one layer's keys or values."""
    slot = workload.batch * workload.config["d_model"]
    memory = slot * workload.memory_slots
    sizes = {slot * workload.beams * workload.new_tokens, memory, memory * workload.beams}
    return copies_in_loops(program.as_text() or "", sizes)


def measure(model: Any, workload: Workload) -> dict[str, float]:
    program = compile_generate(model, workload)
    ms = wall_ms(program, model, *jax.device_put(workload.inputs()), seconds=_SECONDS)
    return {"ms": ms, "cache_copies": len(cache_copies(program, workload))}


def _transformers(names: list[str]) -> dict[str, Any]:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return {"ms": {}, "versions": "transformers is left out: it needs PyTorch"}
    command = [sys.executable, "-m", "benchmarks.encoder_decoder.peer", *names]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def run(args: argparse.Namespace) -> dict[str, Any]:
    names = args.models or list(WORKLOADS)
    peer = _transformers(names)
    print(peer["versions"])
    table = Table(
        {
            "model": -13,
            "jax_ops ms": 10,
            "copied ms": 9,
            "ratio": 5,
            "transformers ms": 15,
            "ratio ": 6,
            "cache copies a step": 19,
        }
    )
    rows = []
    for name in names:
        workload = WORKLOADS[name]
        model = randomized(abstract_model(workload))
        ours, copied = measure(model, workload), measure(WithCopiedCaches(model), workload)
        theirs = peer["ms"].get(name)
        table.add(
            name,
            f"{ours['ms']:.0f}",
            f"{copied['ms']:.0f}",
            f"{copied['ms'] / ours['ms']:.1f}",
            *((f"{theirs:.0f}", f"{theirs / ours['ms']:.1f}") if theirs else ("-", "-")),
            f"{ours['cache_copies']} against {copied['cache_copies']}",
        )
        rows.append({"model": name, "ours": ours, "copied": copied, "transformers_ms": theirs})
    return {"rows": rows, "peer": peer["versions"]}
