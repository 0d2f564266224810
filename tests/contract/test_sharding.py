"""A batch split over four CPU devices gives the unsharded result, and is never gathered."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.checks import assert_close, in_float64
from tests.contract.cases import gradient_of, mapped

both_axis_types = pytest.mark.parametrize(
    "axis_type", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"]
)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def cpu_mesh(axis_type, shape=(2, 2)):
    names = ("x", "y", "z")[: len(shape)]
    return Mesh(np.reshape(jax.devices("cpu"), shape), names, axis_types=(axis_type,) * len(shape))


def specs_for(case, spec, shared):
    return tuple(P() if i in shared else spec for i in range(case.arity))


def run_sharded(case, function, operands, mesh, specs, has_kernel=True):
    """The results, from a program that is checked to move no operand between devices."""
    placed = jax.device_put(tuple(operands), tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*placed).compile()
        results = compiled(*placed)
    hlo = compiled.as_text()
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in hlo
    assert ('custom_call_target="jax_ops_' in hlo) == (has_kernel and case.has_cpu_kernel)
    return results


def assert_split(results, mesh, spec):
    for x in jax.tree.leaves(results):
        assert x.sharding.is_equivalent_to(NamedSharding(mesh, spec), x.ndim)


@both_axis_types
def test_sharded_leading_axis(case, shared, axis_type):
    mesh, spec, operands = cpu_mesh(axis_type), P(("x", "y")), case.operands(8, shared=shared)
    results = run_sharded(case, case.function, operands, mesh, specs_for(case, spec, shared))
    assert_split(results, mesh, spec)
    assert_close(results, in_float64(mapped(case.formula, shared), *operands), case.tolerance)


@both_axis_types
def test_nested_vmap_over_two_sharded_axes(case, shared, axis_type):
    mesh, spec, operands = cpu_mesh(axis_type), P("x", "y"), case.operands(2, 4, shared=shared)
    function, formula = (mapped(mapped(f, shared), shared) for f in (case.function, case.formula))
    results = run_sharded(case, function, operands, mesh, specs_for(case, spec, shared))
    assert_split(results, mesh, spec)
    assert_close(results, in_float64(formula, *operands), case.tolerance)


@both_axis_types
def test_grad_over_a_sharded_axis(case, shared, axis_type):
    mesh, operands = cpu_mesh(axis_type), case.operands(8, shared=shared)
    specs = specs_for(case, P(("x", "y")), shared)
    gradient = gradient_of(case.function)
    results = run_sharded(case, gradient, operands, mesh, specs, case.gradient_has_kernel)
    expected = in_float64(gradient_of(mapped(case.formula, shared)), *operands)
    assert_close(results, expected, case.tolerance)


@both_axis_types
def test_reference_over_a_sharded_axis(case, axis_type):
    mesh, operands = cpu_mesh(axis_type), case.operands(8)
    placed = jax.device_put(operands, NamedSharding(mesh, P(("x", "y"))))
    with jax.set_mesh(mesh):
        function = jax.jit(functools.partial(case.function, implementation="xla"))
        compiled = function.lower(*placed).compile()
        results = compiled(*placed)
    assert "all-gather" not in compiled.as_text()
    assert_close(results, in_float64(mapped(case.formula), *operands), case.tolerance)


@both_axis_types
def test_eager_on_sharded_operands_with_no_mesh_set(case, axis_type):
    mesh, spec, operands = cpu_mesh(axis_type), P(("x", "y")), case.operands(8)
    results = case.function(*jax.device_put(operands, NamedSharding(mesh, spec)))
    assert_split(results, mesh, spec)
    assert_close(results, in_float64(mapped(case.formula), *operands), case.tolerance)


@both_axis_types
def test_batched_operands_that_are_sharded_differently(case, axis_type):
    mesh, operands = cpu_mesh(axis_type), case.operands(8)
    specs = specs_for(case, P("x"), shared=range(1, case.arity))
    results = run_sharded(case, case.function, operands, mesh, specs)
    assert_close(results, in_float64(mapped(case.formula), *operands), case.tolerance)


@both_axis_types
def test_sharded_core_axis_is_gathered(case, axis_type):
    mesh, operands = cpu_mesh(axis_type), case.operands(2)
    shardings = [NamedSharding(mesh, P("x", "y") if x.ndim > 1 else P("x")) for x in operands]
    with jax.set_mesh(mesh):
        results = jax.jit(case.function)(*jax.device_put(operands, shardings))
    assert_close(results, in_float64(mapped(case.formula), *operands), case.tolerance)


@pytest.mark.parametrize(
    ("manual", "axis_type"),
    [({"x", "y"}, AxisType.Explicit), ({"x"}, AxisType.Auto), ({"x"}, AxisType.Explicit)],
    ids=["manual", "partly_automatic", "partly_explicit"],
)
def test_shard_map_and_its_grad(case, shared, manual, axis_type):
    mesh, operands = cpu_mesh(axis_type), case.operands(2, 4, shared=shared)
    local = P("x", "y") if "y" in manual else P("x")
    function = jax.shard_map(
        case.function,
        mesh=mesh,
        in_specs=specs_for(case, local, shared),
        out_specs=local,
        axis_names=manual,
    )

    def with_gradient(f):
        return lambda *xs: (f(*xs), gradient_of(f)(*xs))

    specs = specs_for(case, P("x", "y"), shared)
    results = run_sharded(case, with_gradient(function), operands, mesh, specs)
    expected = in_float64(with_gradient(mapped(mapped(case.formula, shared), shared)), *operands)
    assert_close(results, expected, case.tolerance)


@pytest.mark.parametrize(
    ("shape", "spec"),
    [((4, 1), P("x", "y")), ((2, 2), P("x")), ((1, 2, 2), P("x", ("z", "y")))],
    ids=["nothing_left_to_split", "rest_replicated", "two_axes_left"],
)
def test_shard_map_over_the_first_mesh_axis(case, shape, spec):
    mesh, operands = cpu_mesh(AxisType.Auto, shape), case.operands(4, 4)
    function = jax.shard_map(
        case.function, mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"}
    )
    results = run_sharded(case, function, operands, mesh, [spec] * case.arity)
    assert_close(results, in_float64(mapped(mapped(case.formula)), *operands), case.tolerance)
