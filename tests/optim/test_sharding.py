"""`shard_over` divides the refresh between devices, and changes nothing else."""

import collections

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jax_ops
from jax_ops._linalg.grouping import matrix_cost
from jax_ops.optim import _refresh
from tests.checks import assert_close
from tests.linalg.matrices import gaussian

SHAPES = [(4, 4)] * 3 + [(8, 8)] * 4 + [(4, 8, 3), (5,), (12, 12)]


def mesh_of(axis_type, **sizes):
    types = (axis_type,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices("cpu"))


def three_steps(shard_over):
    scale = jax_ops.optim.scale_by_soap(refresh_every=2, shard_over=shard_over)

    def steps(gradients):
        state, updates = scale.init(gradients[0]), []
        for gradient in gradients:
            update, state = scale.update(gradient, state)
            updates.append(update)
        return updates

    return steps


@pytest.fixture
def gradients(rng):
    return [[gaussian(rng, shape, np.float32) for shape in SHAPES] for _ in range(3)]


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map", "two axes", "split weights"])
def test_same_updates(gradients, how):
    axis_type = AxisType.Auto if how == "auto" else AxisType.Explicit
    mesh = mesh_of(axis_type, data=2, model=2) if how == "two axes" else mesh_of(axis_type, data=4)
    steps = three_steps("data")
    if how == "shard_map":
        steps = jax.shard_map(steps, in_specs=jax.P(), out_specs=jax.P())

    def place(x):
        spec = jax.P("data") if how == "split weights" and x.ndim > 1 else jax.P()
        return jax.device_put(x, NamedSharding(mesh, spec))

    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(three_steps(None))(gradients)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(steps)(jax.tree.map(place, gradients)), expected, 1e-3)


def test_each_of_four_devices_does_about_a_quarter(rng, monkeypatch):
    work, tree_eigh = collections.Counter(), _refresh.tree_eigh

    def counted(stacks, **options):
        cubes = sum(len(x) * x.shape[-1] ** 3 for x in stacks)
        jax.debug.callback(lambda i: work.update({int(i): cubes}), jax.lax.axis_index("data"))
        return tree_eigh(stacks, **options)

    monkeypatch.setattr(_refresh, "tree_eigh", counted)
    shapes = [(12, 36), (12, 12), (12, 48), (48, 12)] * 6 + [(40, 41)]
    gradient = [gaussian(rng, shape, np.float32) for shape in shapes]
    scale = jax_ops.optim.scale_by_soap(shard_over="data")
    with jax.set_mesh(mesh_of(AxisType.Auto, data=4)):
        jax.block_until_ready(scale.update(gradient, scale.init(gradient)))
    jax.effects_barrier()
    total = sum(n**3 for shape in shapes for n in shape)
    assert work.total() == total
    assert [work[i] / total for i in range(4)] == pytest.approx([0.25] * 4, abs=0.02)


@pytest.mark.parametrize("devices", [4, 8, 256])
def test_the_program_does_not_grow_with_the_mesh(devices):
    sizes, counts = [768, 2304, 3072], [60, 12, 24]
    shares = _refresh.deal(sizes, counts, devices)
    loads = shares @ [matrix_cost(n) for n in sizes]
    assert list(shares.sum(axis=0)) == counts
    assert loads.max() <= max(1.1 * loads.mean(), matrix_cost(3072))
    assert len(np.unique(shares, axis=0)) <= 4


def test_an_unknown_axis_is_named(gradients):
    with pytest.raises(ValueError, match=r"shard_over is 'data', expected one of the mesh's axes"):
        jax.eval_shape(three_steps("data"), gradients)
