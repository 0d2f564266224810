"""The rows of the table: an operator, its peers, their arguments, and the bytes that must move."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from benchmarks.block_diffusion import plain
from jax_ops import block_diffusion
from jax_ops.block_diffusion import DeltaParams, DeltaState, PreviewParams, Ramp
from jax_ops.nn import BlockDiffusionConfig
from jax_ops.nn._models.block_diffusion.layers import Layer, Pass

BLOCK, TAPS, TOP_K, TOP_P, CORESET = 32, 4, 8, 0.3, 16


@dataclasses.dataclass(frozen=True)
class Sizes:
    key_heads: int = 16
    value_heads: int = 32
    head_width: int = 128
    experts: int = 256
    width: int = 2048
    hidden: int = 512
    vocab: int = 248_320


@dataclasses.dataclass(frozen=True)
class Row:
    """`unread_bytes` of the arguments are weights of experts that no row takes."""

    ours: Callable[..., Any]
    peers: dict[str, Callable[..., Any]]
    arguments: tuple[Any, ...]
    unread_bytes: int = 0


class _Random:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int, scale: float = 1.0, dtype: Any = jnp.float32) -> Array:
        return jnp.asarray((scale * self.rng.standard_normal(shape, np.float32)).astype(dtype))

    def weights(self, *shape: int, dtype: Any) -> Array:
        """Drawn on the device, since the host is slow to draw so many."""
        return random_weights(self.rng.integers(2**31), shape, dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def random_weights(seed: int | Array, shape: tuple[int, ...], dtype: Any) -> Array:
    scale = shape[-2] ** -0.5 if len(shape) > 1 else 0.1
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)


def _delta(sizes: Sizes, batch: int, rows: int, *, previews: bool) -> Row:
    normal, nv, d = _Random().normal, sizes.value_heads, sizes.head_width
    channels = (2 * sizes.key_heads + nv) * d
    state = DeltaState(normal(batch, TAPS - 1, channels), normal(batch, nv, d, d))
    inputs = normal(batch, rows, channels), normal(batch, rows, nv, d), normal(batch, rows, nv)
    params = DeltaParams(normal(channels, TAPS, scale=0.5), normal(nv) - 2, normal(nv), normal(d))
    if previews:
        own = PreviewParams(normal(channels, TAPS - 1, scale=0.5), *(normal(nv) for _ in range(3)))
        return Row(block_diffusion.preview, {"plain": plain.preview}, (state, *inputs, params, own))
    b = normal(batch, rows, nv)
    return Row(block_diffusion.commit, {"plain": plain.commit}, (state, *inputs, b, params))


def _with_options(name: str, arguments: tuple[Any, ...], **options: Any) -> Row:
    ours, peer = (functools.partial(getattr(x, name), **options) for x in (block_diffusion, plain))
    return Row(ours, {"plain": peer}, arguments)


def _moes(taken: int) -> dict[str, Callable[..., Array]]:
    return {name: functools.partial(f, top_k=TOP_K, taken=taken) for name, f in plain.MOES.items()}


def _coreset(sizes: Sizes) -> Row:
    logits = _Random().normal(1, BLOCK, sizes.experts)
    return _with_options("expert_coreset", (logits,), top_k=TOP_K, top_p=TOP_P)


def _moe(sizes: Sizes, batch: int) -> Row:
    """Each example has its own coreset."""
    random, experts, dtype = _Random(), sizes.experts, jnp.bfloat16
    inside = random.rng.permuted(np.tile(np.arange(experts) < CORESET, (batch, 1, 1)), axis=-1)
    logits = jnp.where(inside, random.normal(batch, BLOCK, experts), -1e30)
    shapes = [(sizes.width, sizes.hidden)] * 2 + [(sizes.hidden, sizes.width)]
    weights = [random.weights(experts, *shape, dtype=dtype) for shape in shapes]
    taken = int(np.sum(inside.any(0)))
    unread = sum(w.nbytes for w in weights) // experts * (experts - taken)
    x = random.normal(batch, BLOCK, sizes.width, dtype=dtype)
    ours = functools.partial(block_diffusion.moe, top_k=TOP_K)
    return Row(ours, _moes(taken), (x, logits, *weights), unread)


def _pick(sizes: Sizes) -> Row:
    random, length = _Random(), 512
    counts = np.bincount(random.rng.integers(sizes.vocab, size=length), minlength=sizes.vocab)
    logits = random.normal(1, BLOCK, sizes.vocab, scale=3)
    arguments = logits, jnp.asarray(counts[None]), jnp.asarray([length])
    rules: dict[str, Any] = {"forbid": [sizes.vocab - 1], "ramps": [Ramp([1, 2], 8.0, 256, 1024)]}
    return _with_options("pick", arguments, frequency=0.25, presence=0.5, repetition=1.1, **rules)


def _preview_layer(sizes: Sizes) -> Row:
    """Norms, projections, all the experts' work and both residual sums."""
    config = BlockDiffusionConfig(
        vocab_size=1,
        mask_id=0,
        width=sizes.width,
        layers=1,
        key_heads=sizes.key_heads,
        key_width=sizes.head_width,
        value_heads=sizes.value_heads,
        value_width=sizes.head_width,
        experts=sizes.experts,
        expert_width=sizes.hidden,
        shared_width=sizes.hidden,
        dtype=jnp.bfloat16,
    )
    random = _Random()

    def draw(x: jax.ShapeDtypeStruct) -> Array:
        if x.ndim == 3:
            return random.weights(*x.shape, dtype=x.dtype)
        is_matrix = x.dtype == config.dtype
        return random.normal(*x.shape, scale=x.shape[0] ** -0.5 if is_matrix else 1, dtype=x.dtype)

    layer = jax.tree.map(draw, jax.eval_shape(lambda: Layer(config, False, nnx.Rngs(0))))
    state = jax.tree.map(
        lambda x: random.normal(*x.shape, dtype=x.dtype), layer.mixer.empty_state(1, 0)
    )
    x = random.normal(1, BLOCK, sizes.width, dtype=config.dtype)

    run = Pass(False, lengths=jnp.array([BLOCK]), positions=jnp.array([0]), top_p=TOP_P)

    @jax.jit
    def dropped_experts(layer: Layer, state: DeltaState, x: Array) -> Array:
        x += layer.mixer(state, layer.mixer_norm(x), run)[1]
        logits = layer.experts.router(layer.experts_norm(x))
        return jnp.sum(block_diffusion.expert_coreset(logits, TOP_K, TOP_P)[0, 0] < -1e29)

    expert_bytes = 3 * layer.experts.gate[...].nbytes // sizes.experts
    dropped = int(dropped_experts(layer, state, x))
    return Row(
        ours=lambda layer, state, x: layer(state, x, run)[1],
        peers={
            name: functools.partial(plain.preview_layer, top_p=TOP_P, moe=moe)
            for name, moe in _moes(sizes.experts - dropped).items()
        },
        arguments=(layer, state, x),
        unread_bytes=expert_bytes * dropped,
    )


ROWS: dict[str, Callable[[Sizes], Row]] = {
    "preview": functools.partial(_delta, batch=1, rows=BLOCK, previews=True),
    "preview, batch 16": functools.partial(_delta, batch=16, rows=BLOCK, previews=True),
    "commit": functools.partial(_delta, batch=1, rows=BLOCK, previews=False),
    "commit, batch 16": functools.partial(_delta, batch=16, rows=BLOCK, previews=False),
    "commit, T = 2048": functools.partial(_delta, batch=1, rows=2048, previews=False),
    "expert_coreset": _coreset,
    "moe, bfloat16": functools.partial(_moe, batch=1),
    "moe, bfloat16, batch 16": functools.partial(_moe, batch=16),
    "pick": _pick,
    "preview layer, bfloat16": _preview_layer,
}
