"""A GPT-2 in plain JAX, with float32 weights and bfloat16 activations."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks import machine

_HEAD_SIZE = 64


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    width: int
    vocabulary: int
    length: int
    batch: int


def init(size: Size) -> Any:
    rng, width = np.random.default_rng(0), size.width

    def weight(rows: int, columns: int, scale: float = 0.02) -> np.ndarray:
        return scale * rng.standard_normal((rows, columns), np.float32)

    def linear(rows: int, columns: int, scale: float = 0.02) -> dict[str, np.ndarray]:
        return {"weight": weight(rows, columns, scale), "bias": np.zeros(columns, np.float32)}

    def norm() -> dict[str, np.ndarray]:
        return {"scale": np.ones(width, np.float32), "bias": np.zeros(width, np.float32)}

    def layer() -> dict[str, Any]:
        small = 0.02 / (2 * size.layers) ** 0.5
        return {
            "norms": [norm(), norm()],
            "qkv": linear(width, 3 * width),
            "out": linear(width, width, small),
            "up": linear(width, 4 * width),
            "down": linear(4 * width, width, small),
        }

    embeddings = {"tokens": weight(size.vocabulary, width), "positions": weight(size.length, width)}
    return embeddings | {"layers": [layer() for _ in range(size.layers)], "norm": norm()}


def _linear(weights: dict[str, Array], x: Array) -> Array:
    return x @ weights["weight"].astype(x.dtype) + weights["bias"].astype(x.dtype)


def _norm(weights: dict[str, Array], x: Array) -> Array:
    return (jax.nn.standardize(x) * weights["scale"] + weights["bias"]).astype(jnp.bfloat16)


def loss(params: Any, tokens: Array) -> Array:
    """The mean cross-entropy of each of `[batch, length + 1]` tokens but the first."""
    x = params["tokens"][tokens[:, :-1]] + params["positions"]
    for layer in params["layers"]:
        qkv = _linear(layer["qkv"], _norm(layer["norms"][0], x))
        attended = jax.nn.dot_product_attention(
            *jnp.split(qkv.reshape(*x.shape[:2], -1, _HEAD_SIZE), 3, axis=2),
            is_causal=True,
            implementation="cudnn" if machine.on_gpu() else "xla",
        )
        x += _linear(layer["out"], attended.reshape(x.shape))
        x += _linear(layer["down"], jax.nn.gelu(_linear(layer["up"], _norm(layer["norms"][1], x))))
    logits = _norm(params["norm"], x) @ params["tokens"].T.astype(jnp.bfloat16)
    return optax.softmax_cross_entropy_with_integer_labels(
        logits.astype(jnp.float32), tokens[:, 1:]
    ).mean()


def compile_step(optimizer: optax.GradientTransformation, size: Size, params: Any) -> Any:
    """Maps `(params, state, tokens, rate)` to the new parameters and state, in place."""

    def step(params: Any, state: Any, tokens: Array, rate: Array) -> tuple[Any, Any]:
        gradients, _ = optax.clip_by_global_norm(1).update(jax.grad(loss)(params, tokens), ())
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, jax.tree.map(lambda x: rate * x, updates)), state

    tokens = jax.ShapeDtypeStruct((size.batch, size.length + 1), jnp.int32)
    operands = params, jax.eval_shape(optimizer.init, params), tokens, np.float32(0)
    return jax.jit(step, donate_argnums=(0, 1)).lower(*operands).compile()


def start(optimizer: optax.GradientTransformation, params: Any) -> tuple[Any, Any]:
    """Fresh copies on the device, for a step to use up."""
    return jax.device_put(params), jax.jit(optimizer.init)(params)
