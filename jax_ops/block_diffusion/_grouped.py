"""moe in plain JAX, in a time that follows top_k and not the number of experts.

Each expert's rows fill a few equal tiles, and each tile gets a copy of its expert's weights. That
leaves batched products of a static shape, which every transformation and platform can take.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import silu, softmax

from jax_ops.block_diffusion import _reference
from jax_ops.block_diffusion._arguments import accumulator

# On a smaller tile, copying the weights would cost more than multiplying by them.
_LEAST_TILE = 128


def moe(x: Array, logits: Array, *weights: Array, top_k: int) -> list[Array]:
    """One example."""
    rows, experts = logits.shape
    if not any(map(jax.export.is_symbolic_dim, logits.shape)):
        # Half of an average group, so that padding adds at most half.
        tile = _LEAST_TILE * max(rows * top_k // (2 * experts * _LEAST_TILE), 1)
        tiles = (rows * top_k + experts * (tile - 1)) // tile
        if 2 * tiles * tile < rows * experts:
            return [_in_tiles(x, logits, weights, top_k, tiles, tile)]
    return _reference.moe(x, logits, *weights, top_k=top_k)


def _in_tiles(
    x: Array, logits: Array, weights: Sequence[Array], top_k: int, tiles: int, tile: int
) -> Array:
    used, kept = _reference.routing(logits, top_k)
    counts = jnp.cumsum(used, 0, dtype=jnp.int32)
    own_tiles = (counts[-1] + tile - 1) // tile
    ends = jnp.cumsum(own_tiles)
    owners = jnp.sum(jnp.arange(tiles, dtype=ends.dtype)[:, None] >= ends[None], 1)

    # A row's j-th used expert, as a mask. A choice that is skipped gets a slot past the end.
    ranks = jnp.where(used, jnp.cumsum(used, 1, dtype=jnp.int32) - 1, -1)
    is_choice = ranks[:, None] == jnp.arange(top_k, dtype=jnp.int32)[None, :, None]

    def of_choices(values: Array) -> Array:
        return jnp.sum(jnp.where(is_choice, values[:, None], 0), 2)

    past_end = tiles * tile + jnp.arange(len(x) * top_k, dtype=jnp.int32).reshape(-1, top_k)
    slots = of_choices(((ends - own_tiles) * tile)[None] + counts - 1)
    slots = jnp.where(is_choice.any(2), slots, past_end)

    copies = jnp.broadcast_to(x[:, None], (*slots.shape, x.shape[1]))
    empty = jnp.zeros_like(x, shape=(tiles * tile, x.shape[1]))
    grouped = empty.at[slots].set(copies, mode="drop", unique_indices=True)

    def product(rows: Array, matrices: Array) -> Array:
        # The conversions make the tiles' gradients add up in full precision.
        own = _take(matrices.astype(accumulator(x)), owners)
        return _reference.einsum("gti,gio->gto", rows, own.astype(x.dtype))

    gate, up, down = weights
    grouped = grouped.reshape(tiles, tile, x.shape[1])
    first, second = (product(grouped, w).astype(accumulator(x)) for w in (gate, up))
    outputs = lax.collapse(product((silu(first) * second).astype(x.dtype), down), 0, 2)
    chosen = _take(outputs, slots, are_unique=True)
    shares = of_choices(softmax(kept)).astype(accumulator(x))
    return jnp.sum(shares[..., None] * chosen.astype(shares.dtype), 1).astype(x.dtype)


def _take(x: Array, indices: Array, are_unique: bool = False) -> Array:
    """Past the end there are zeros."""
    sharding = jax.typeof(x).sharding
    whole = sharding.update(spec=jax.P()) if sharding.mesh.explicit_axes else None
    return x.at[indices].get(
        mode="fill", fill_value=0, unique_indices=are_unique, out_sharding=whole
    )


def with_examples_joined(function: Callable[..., Sequence[Array]], *operands: Array) -> Array:
    """Calls the batched moe `function` with examples that share their weights as one.

    They then share their tiles too. An axis that devices may divide keeps an example for each.
    """
    x, logits, *weights = operands
    mesh = jax.typeof(x).sharding.mesh
    devices = math.prod(mesh.shape[name] for name in (*mesh.auto_axes, *mesh.explicit_axes))
    is_known = not any(map(jax.export.is_symbolic_dim, x.shape))
    can_join = is_known and x.size > 0 and x.shape[:-2] == logits.shape[:-2]
    for axis, size in enumerate(x.shape[:-2]):
        if can_join and all(w.shape[axis] == 1 for w in weights) and devices % size:
            kept, rows = math.gcd(size, devices), x.shape[-2]
            join = functools.partial(_join, axis=axis, kept=kept)
            y = with_examples_joined(function, join(x), join(logits), *weights)
            y = y.reshape(*y.shape[:-2], size // kept, rows, y.shape[-1])
            return lax.collapse(jnp.moveaxis(y, -3, axis + 1), axis, axis + 2)
    return function(*operands)[0]


def _join(x: Array, *, axis: int, kept: int) -> Array:
    split = x.reshape(*x.shape[:axis], kept, x.shape[axis] // kept, *x.shape[axis + 1 :])
    return lax.collapse(jnp.moveaxis(split, axis + 1, -3), x.ndim - 2, x.ndim)
