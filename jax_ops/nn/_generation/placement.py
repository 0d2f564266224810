"""Runs a search on arrays whose mesh axes are explicit."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def with_automatic_axes[T](function: Callable[..., T], by_row: Any, *args: Any) -> T:
    """`function(*args)`, with results that lead with rows split as the rows of `by_row` are.

    With explicit axes, every gather and loop state would need its sharding spelled out.
    """
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves(args)]
    split = [sharding.mesh for sharding in shardings if any(sharding.spec)]
    if not split:
        return function(*args)
    rows = jax.tree.leaves(by_row)[0]
    whole = NamedSharding(split[0], PartitionSpec())
    in_rows = whole.update(spec=PartitionSpec(jax.typeof(rows).sharding.spec[0]))

    def placement(x: Any) -> NamedSharding:
        return in_rows if x.ndim and len(rows) and x.shape[0] % len(rows) == 0 else whole

    shapes = jax.eval_shape(jax.sharding.auto_axes(function, out_sharding=whole), *args)
    return jax.sharding.auto_axes(function, out_sharding=jax.tree.map(placement, shapes))(*args)
