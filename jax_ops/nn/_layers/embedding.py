"""Tables with a row for each token or position."""

import jax
from flax import nnx
from jax import Array
from jax.typing import DTypeLike


def make_table(rows: int, width: int, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param((0.02 * jax.random.normal(rngs.params(), (rows, width))).astype(dtype))


def look_up(table: nnx.Param, indices: Array, dtype: DTypeLike) -> Array:
    """Rows of `table`, and NaN for an index outside it."""
    placing = jax.typeof(indices).sharding
    rows = (
        table[...]
        .at[indices]
        .get(
            mode="fill",
            wrap_negative_indices=False,
            out_sharding=placing.update(spec=(*placing.spec, None)) if any(placing.spec) else None,
        )
    )
    return rows.astype(dtype)
