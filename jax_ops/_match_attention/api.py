"""The public function: argument checks, defaults and documentation."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, overload

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ops._arguments import as_array, require_choice
from jax_ops._backward import OperatorWithBackward
from jax_ops._match_attention import kernels, reference
from jax_ops._match_attention.reference import Similarity, window_shape
from jax_ops._primitive import Implementation

type Radius = int | tuple[int, int]

_attend = OperatorWithBackward(
    "match_attention",
    core_ranks=[4, 4, 4, 4],
    results=kernels.result_types,
    reference=reference.attend,
    kernels=kernels.FORWARD_KERNELS,
    backward_kernels=kernels.BACKWARD_KERNELS,
)


@overload
def match_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    position: ArrayLike,
    *,
    radius: Radius = ...,
    similarity: Similarity = ...,
    scale: float | None = ...,
    return_weights: Literal[False] = ...,
    implementation: Implementation = ...,
) -> Array: ...


@overload
def match_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    position: ArrayLike,
    *,
    radius: Radius = ...,
    similarity: Similarity = ...,
    scale: float | None = ...,
    return_weights: Literal[True],
    implementation: Implementation = ...,
) -> tuple[Array, Array]: ...


def match_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    position: ArrayLike,
    *,
    radius: Radius = (1, 1),
    similarity: Similarity = "l1",
    scale: float | None = None,
    return_weights: bool = False,
    implementation: Implementation = None,
) -> Array | tuple[Array, Array]:
    """Attends from each pixel and head to a small window of keys around a continuous position.

    The weights are the bilinear blend of the softmaxes around the position's four nearest keys,
    which makes them differentiable in the position. Leading axes broadcast.

    Args:
        query: `[..., H, W, heads, D]`.
        key: `[..., Hk, Wk, heads, D]`, of the query's dtype. Its grid must hold a window.
        value: Shaped and typed like `key`.
        position: `[..., H, W, heads, 2]`, absolute (x, y) in the key grid, not in half precision.
            It is clamped so that the window fits. A NaN gives NaN there, and no gradient.
        radius: (rx, ry), or one int for both. The window has 2 ry + 2 rows and 2 rx + 2 columns.
        similarity: "l1" scores a key by `-scale * sum(abs(q - k))`, "dot" by `scale * sum(q * k)`.
        scale: A static number. None means `D ** -0.5`.
        return_weights: Whether to return the weights too. They are differentiable.
        implementation: "cuda" insists on the CUDA kernels and "xla" on plain `jax.numpy`.
            None takes the kernels wherever they fit.

    Returns:
        The result `[..., H, W, heads, D]`, or that and the weights
        `[..., H, W, heads, (2 ry + 2) * (2 rx + 2)]`, rows first. Both have the query's dtype.
    """
    radius = as_radius("match_attention", radius)
    check_scoring("match_attention", similarity, scale)
    query, key, value = _features(query=query, key=key, value=value)
    position = _position(position)
    _check_shapes(query, key, value, position, radius)
    results = _attend(
        query,
        key,
        value,
        position,
        radius=radius,
        similarity=similarity,
        scale=float(max(query.shape[-1], 1) ** -0.5 if scale is None else scale),
        return_weights=bool(return_weights),
        implementation=implementation,
    )
    return (results[0], results[1]) if return_weights else results[0]


def as_radius(caller: str, radius: Any) -> tuple[int, int]:
    """(rx, ry), from that or from one int."""
    pair = radius if isinstance(radius, Sequence) else (radius, radius)
    if len(pair) != 2 or not all(isinstance(r, numbers.Integral) and int(r) >= 0 for r in pair):
        raise ValueError(
            f"{caller}: radius is {radius!r}, expected a non-negative int or two, (rx, ry)"
        )
    return int(pair[0]), int(pair[1])


def check_scoring(caller: str, similarity: Any, scale: Any) -> None:
    require_choice(f"{caller}: similarity", similarity, ["l1", "dot"])
    if scale is not None and not isinstance(scale, numbers.Real):
        raise TypeError(
            f"{caller}: scale is {type(scale).__name__}, expected None or a Python number; "
            "to learn a scale, multiply query and key by it"
        )
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"{caller}: scale is {scale}, expected a finite number")


def _as_grid(name: str, x: ArrayLike, layout: str) -> Array:
    x = as_array(f"match_attention: {name}", x)
    if x.ndim < 4:
        raise ValueError(f"match_attention: {name} has shape {x.shape}, expected {layout}")
    return x


def _features(**named: ArrayLike) -> list[Array]:
    arrays = [_as_grid(name, x, "[..., H, W, heads, D]") for name, x in named.items()]
    dtype = arrays[0].dtype
    if dtype not in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64):
        raise TypeError(
            f"match_attention: query has dtype {dtype}, "
            "expected float16, bfloat16, float32 or float64"
        )
    for name, x in zip(named, arrays, strict=True):
        if x.dtype != dtype:
            raise TypeError(
                f"match_attention: {name} has dtype {x.dtype}, expected the query's, {dtype}"
            )
    return arrays


def _position(position: ArrayLike) -> Array:
    position = _as_grid("position", position, "[..., H, W, heads, 2]")
    if jnp.issubdtype(position.dtype, jnp.integer):
        return position.astype(jnp.float32)
    if position.dtype not in (jnp.float32, jnp.float64):
        raise TypeError(
            f"match_attention: position has dtype {position.dtype}, expected float32; "
            "half precision cannot tell neighbouring pixels apart (bfloat16 turns 901 into 900)"
        )
    return position


def _check_shapes(
    query: Array, key: Array, value: Array, position: Array, radius: tuple[int, int]
) -> None:
    def expect(name: str, x: Array, last_axes: Sequence[int], reason: str) -> None:
        if x.shape[-len(last_axes) :] != tuple(last_axes):
            raise ValueError(
                f"match_attention: {name} has shape {x.shape}, "
                f"expected [..., {', '.join(map(str, last_axes))}], {reason}"
            )

    expect("key", key, query.shape[-2:], "the query's heads and D")
    expect("value", value, key.shape[-4:], "like the key")
    expect("position", position, (*query.shape[-4:-1], 2), "an (x, y) for each query")
    (height, width), (rows, columns) = key.shape[-4:-2], window_shape(radius)
    if height < rows or width < columns:
        raise ValueError(
            f"match_attention: key has a grid of {height} x {width}, "
            f"expected at least the {rows} x {columns} window of radius {radius}"
        )
    leading = [x.shape[:-4] for x in (query, key, value, position)]
    try:
        jnp.broadcast_shapes(*leading)
    except ValueError:
        raise ValueError(
            f"match_attention: query, key, value and position have the leading axes {leading}, "
            "expected axes that broadcast"
        ) from None
