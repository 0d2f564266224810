"""Match attention on one example, in plain `jax.numpy`."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

type Similarity = Literal["l1", "dot"]


def window_shape(radius: tuple[int, int]) -> tuple[int, int]:
    """The window's rows and columns, for a radius (rx, ry)."""
    return 2 * radius[1] + 2, 2 * radius[0] + 2


def attend(
    query: Array,
    key: Array,
    value: Array,
    position: Array,
    *,
    radius: tuple[int, int],
    similarity: Similarity,
    scale: float,
    return_weights: bool,
) -> list[Array]:
    """The result, and the weights if they are wanted."""
    dtype, (height, width, heads, _) = query.dtype, key.shape
    wide = jnp.float32 if dtype.itemsize < 4 else dtype
    dy, dx = np.indices(window_shape(radius), np.int32).reshape(2, 1, 1, 1, -1)

    # A pixel with a NaN position works on zeros, so that nothing flows back from it.
    lost = jnp.isnan(position).any(axis=-1, keepdims=True)
    position = jnp.where(lost, 0, position)
    left, fx = _cell(position[..., :1], radius[0], width)
    top, fy = _cell(position[..., 1:], radius[1], height)

    def windows(grid: Array) -> Array:
        """[H, W, heads, window, D]"""
        head = jnp.arange(heads, dtype=jnp.int32).reshape(1, 1, heads, 1)
        gathered = _gather(grid.astype(wide), top + dy, left + dx, head)
        return jnp.where(lost[..., None], 0, gathered)

    queries = jnp.where(lost, 0, query.astype(wide))[..., None, :]
    if similarity == "l1":
        difference = queries - windows(key)
        # Unlike jnp.abs, this has the derivative 0 at 0.
        scores = -scale * jnp.sum(difference * jnp.sign(difference), axis=-1)
    else:
        scores = scale * jnp.sum(queries * windows(key), axis=-1)
    if radius == (0, 0):
        # A softmax over one key is constant, but its derivative would leave rounding errors.
        scores = lax.stop_gradient(scores)

    # The four sub-windows lie along a new first axis.
    down, right = np.indices((2, 2)).reshape(2, 4, 1, 1, 1, 1)
    inside = (abs(dy - down - radius[1]) <= radius[1]) & (abs(dx - right - radius[0]) <= radius[0])
    shares = jnp.where(down, fy, 1 - fy) * jnp.where(right, fx, 1 - fx)
    spread = jax.nn.softmax(jnp.where(inside, scores, -jnp.inf))
    weights = jnp.sum(shares.astype(wide) * spread, axis=0)

    result = jnp.sum(weights[..., None] * windows(value), axis=-2)
    wanted = [result, weights] if return_weights else [result]
    return [jnp.where(lost, jnp.nan, x).astype(dtype) for x in wanted]


def _gather(grid: Array, *indices: Array) -> Array:
    mesh = jax.typeof(grid).sharding.mesh
    # Under explicit mesh axes, a grid that the examples share leaves the sharding open.
    whole = jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None
    return grid.at[indices].get(
        mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=whole
    )


def _cell(x: Array, radius: int, size: int) -> tuple[Array, Array]:
    """The window's first index along one axis, and how far past its cell's corner `x` lies."""
    clamped = jnp.clip(lax.stop_gradient(x), radius, size - 1 - radius)
    corner = jnp.minimum(clamped.astype(jnp.int32), size - 2 - radius)
    # On a bound, jnp.clip alone would halve the derivative.
    return corner - radius, jnp.where(clamped == x, x, clamped) - corner.astype(x.dtype)
