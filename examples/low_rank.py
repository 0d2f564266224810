"""Finds how far each weight matrix of a checkpoint can be compressed, by a truncated SVD.

python examples/low_rank.py
python examples/low_rank.py --model openai-community/gpt2 --error 0.3
"""

import argparse
import collections
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from huggingface_hub import snapshot_download
from jax import Array
from safetensors import SafetensorError
from safetensors.flax import load_file

import jax_ops


def load_matrices(model: str) -> dict[tuple[int, ...], Array]:
    """The layers' matrices, stacked by shape."""
    folder = (
        model if Path(model).is_dir() else snapshot_download(model, allow_patterns="*.safetensors")
    )
    stacks = collections.defaultdict(list)
    for path in sorted(Path(folder).glob("*.safetensors")):
        for name, weight in load_file(path).items():
            is_in_layer = any(part.isdecimal() for part in name.split("."))
            if weight.ndim == 2 and is_in_layer:
                stacks[weight.shape].append(weight.astype(jnp.float32))
    if not stacks:
        raise ValueError(f"{model} has no safetensors file with matrices in numbered layers")
    return {shape: jnp.stack(stack) for shape, stack in sorted(stacks.items())}


@functools.partial(jax.jit, static_argnums=0)
def truncate(svd: Callable[..., Any], weights: Array, error: float) -> tuple[Array, Array]:
    """The least ranks that keep the relative error, and the errors that they really give."""
    u, s, vh = svd(weights, full_matrices=False)
    left_out = jnp.cumsum(s[:, ::-1] ** 2, axis=1)[:, ::-1]
    is_kept = left_out > error**2 * left_out[:, :1]
    rebuilt = jnp.matmul(u * (s * is_kept)[:, None], vh, precision="highest")
    norm = jnp.linalg.matrix_norm
    return is_kept.sum(1), norm(weights - rebuilt) / norm(weights)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a Hub name or a folder"
    )
    parser.add_argument("--error", type=float, default=0.4, help="in the Frobenius norm")
    args = parser.parse_args()
    if not 0 <= args.error < 1:
        parser.error(f"--error is {args.error}, expected at least 0 and less than 1")
    try:
        stacks = load_matrices(args.model)
    except (OSError, ValueError, SafetensorError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")

    for name, svd in (("jax_ops.svd", jax_ops.svd), ("jnp.linalg.svd", jnp.linalg.svd)):
        for _ in range(2):  # The first round compiles.
            start = time.perf_counter()
            results = jax.device_get([truncate(svd, x, args.error) for x in stacks.values()])
        print(f"{name}: {1e3 * (time.perf_counter() - start):.0f} ms on {jax.default_backend()}")
        for (m, n), (ranks, errors) in zip(stacks, results, strict=True):
            print(
                f"  {len(ranks)} of {m} x {n}: ranks {ranks.min()} to {ranks.max()}, "
                f"{ranks.mean() * (m + n) / (m * n):.0%} of the parameters, "
                f"worst error {errors.max():.3f}"
            )


if __name__ == "__main__":
    main()
