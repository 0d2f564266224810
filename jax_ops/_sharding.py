"""Splits an operator's batch axes over devices, and keeps each example whole."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_ops._batch import batch_shape


def batch_axes(types: Sequence[Any], rank: int) -> tuple[tuple[int, ...], list[Any]]:
    """The broadcast sizes of the first `rank` axes, and the mesh axes that they are split over."""
    sizes = batch_shape(types, rank)
    specs = [(*t.sharding.spec, *[None] * rank) for t in types]
    return sizes, [next(filter(None, (s[axis] for s in specs)), None) for axis in range(rank)]


def mesh_of(operands: Sequence[Array]) -> contextlib.AbstractContextManager[Any]:
    """Sets the operands' explicit mesh if none is set, for the unsharded arrays beside them."""
    if jax.sharding.get_abstract_mesh().empty:
        for x in operands:
            if (mesh := jax.typeof(x).sharding.mesh).explicit_axes:
                return jax.sharding.use_abstract_mesh(mesh)
    return contextlib.nullcontext()


def like_batch(
    mesh: Any, sizes: Sequence[int], spec: Sequence[Any], shape: Sequence[int]
) -> NamedSharding:
    """Splits an array of `shape` as the batch is split, except along shared and core axes."""
    batch = [part if shape[axis] == sizes[axis] else None for axis, part in enumerate(spec)]
    return NamedSharding(mesh, PartitionSpec(*batch, *[None] * (len(shape) - len(batch))))


def split_over_devices[R](local: Callable[..., R], rank: int) -> Callable[..., R]:
    """Lets XLA run `local` on each device's share of the first `rank` axes."""
    traced = jax.sharding.get_abstract_mesh()
    free = {name: size for name, size in traced.shape.items() if name not in traced.manual_axes}
    if traced.manual_axes and math.prod(free.values()) == 1:
        return local

    def rule(_mesh: Any, operands: Sequence[Any], results: Sequence[Any]) -> SdyShardingRule:
        sizes = results[0].shape[:rank]
        factors = [
            [
                f"batch{axis}" if axis < rank and size == sizes[axis] else f"own{index}_{axis}"
                for axis, size in enumerate(value.shape)
            ]
            for index, value in enumerate([*operands, *results])
        ]
        mappings = tuple(ArrayMapping(*names) for names in factors)
        whole = tuple(name for names in factors for name in names if name.startswith("own"))
        return SdyShardingRule(
            mappings[: len(operands)], mappings[len(operands) :], need_replication_factors=whole
        )

    def on_one_device(*operands: Array) -> R:
        # Under the caller's mesh this would emit sharding constraints, too late for XLA to remove.
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return local(*operands)

    def partition(mesh: Any, operands: Any, results: Any) -> tuple[Any, ...]:
        first = results[0]
        if isinstance(first.sharding, NamedSharding):
            named_mesh, (_, spec) = mesh, batch_axes([first], rank)
        else:
            named_mesh = AbstractMesh(tuple(free.values()), tuple(free))
            spec = _spec_of_tiles(first, named_mesh, rank)

        def shard(value: Any) -> NamedSharding:
            return like_batch(named_mesh, first.shape, spec, value.shape)

        return mesh, on_one_device, jax.tree.map(shard, results), jax.tree.map(shard, operands)

    split = custom_partitioning(local)
    split.def_partition(partition, sharding_rule=rule)
    return split


def _spec_of_tiles(value: Any, mesh: AbstractMesh, rank: int) -> list[Any]:
    """The mesh axes that split each of the first `rank` axes, read from XLA's grid of devices.

    That grid is all that JAX passes on inside a `shard_map` over part of a mesh. Any answer gives
    the right results, and the one that matches the grid moves no data.
    """
    tiling = value.sharding._to_xla_hlo_sharding(value.ndim)
    if not tiling.is_tiled():
        return [None] * rank
    grid = np.reshape(tiling.tile_assignment_devices(), tiling.tile_assignment_dimensions())
    # Where in the grid one step from device 0 along each mesh axis leads.
    steps = {
        name: np.argwhere(grid == math.prod(mesh.axis_sizes[index + 1 :]))[0]
        for index, name in enumerate(mesh.axis_names)
        if mesh.shape[name] > 1
    }

    def major_to_minor(axis: int) -> tuple[str, ...]:
        names = [name for name, step in steps.items() if step[axis]]
        return tuple(sorted(names, key=lambda name: -steps[name][axis]))

    return [major_to_minor(axis) or None for axis in range(rank)]
