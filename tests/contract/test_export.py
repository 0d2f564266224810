"""`jax.export` carries an operator's kernels, for any batch size and for other machines."""

import jax
import numpy as np
import pytest
from jax import export
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.checks import assert_close, in_float64, kernel_calls
from tests.contract.cases import gradient_of, mapped


def exported(case, function, operands, platforms=None):
    allowed = [export.DisabledSafetyCheck.custom_call(target) for target in case.targets]
    return export.export(jax.jit(function), platforms=platforms, disabled_checks=allowed)(*operands)


def test_export(case):
    operands = case.operands(3)
    results = exported(case, case.function, operands).call(*operands)
    assert_close(results, in_float64(mapped(case.formula), *operands), case.tolerance)


def test_export_of_grad(case):
    operands = case.operands()
    results = exported(case, gradient_of(case.function), operands).call(*operands)
    assert_close(results, in_float64(gradient_of(case.formula), *operands), case.tolerance)


def test_export_with_a_symbolic_batch(case, shared):
    (batch,) = export.symbolic_shape("batch")
    types = [
        jax.ShapeDtypeStruct(x.shape if i in shared else (batch, *x.shape), x.dtype)
        for i, x in enumerate(case.operands())
    ]
    program = exported(case, case.function, types)
    for size in (1, 5):
        operands = case.operands(size, shared=shared)
        expected = in_float64(mapped(case.formula, shared), *operands)
        assert_close(program.call(*operands), expected, case.tolerance)


@pytest.mark.cuda_build
def test_export_for_several_platforms(case):
    operands = case.operands(3)
    program = exported(case, case.function, operands, platforms=("cpu", "cuda", "tpu"))
    assert len(kernel_calls(program.mlir_module())) == case.calls + case.has_cpu_kernel
    expected = in_float64(mapped(case.formula), *operands)
    assert_close(program.call(*operands), expected, case.tolerance)


def test_export_of_shard_map(case):
    mesh, operands = Mesh(np.array(jax.devices("cpu")), ("x",)), case.operands(8)
    placed = jax.device_put(operands, NamedSharding(mesh, P("x")))
    function = jax.shard_map(case.function, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    results = exported(case, function, placed, platforms=("cpu",)).call(*placed)
    assert_close(results, in_float64(mapped(case.formula), *operands), case.tolerance)
