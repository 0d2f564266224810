"""Reverse mode runs a declared backward kernel, and nothing of the reference."""

import functools

import jax
import numpy as np
import pytest

from tests.checks import assert_close, in_float64, kernel_calls, lowered_for
from tests.contract.cases import gradient_of, mapped
from tests.contract.weighted_spectrum import formula, with_backward
from tests.linalg import matrices


@pytest.fixture
def operands(rng):
    a = np.stack([matrices.lopsided(rng, 4) for _ in range(3)])
    return a.astype(np.float32), rng.uniform(0.1, 1, 4).astype(np.float32)


@pytest.mark.parametrize(
    "transform",
    [
        gradient_of,
        lambda f: gradient_of(mapped(f, shared=[1])),
        lambda f: mapped(gradient_of(f), shared=[1]),
        jax.jacrev,
    ],
    ids=["grad", "grad_of_vmap", "vmap_of_grad", "jacrev"],
)
def test_reverse_mode_is_custom_calls_alone(operands, transform):
    def with_results(*xs):
        return with_backward(*xs), transform(with_backward)(*xs)

    stablehlo = lowered_for("cpu", with_results, *operands)
    assert len(kernel_calls(stablehlo)) >= 2
    assert "lapack" not in stablehlo


def test_unused_result_and_options_reach_the_backward_kernel(operands):
    def gradient(f):
        cubed = mapped(functools.partial(f, power=3), shared=[1])
        return gradient_of(lambda *xs: cubed(*xs)[0])

    actual = jax.jit(gradient(with_backward))(*operands)
    assert_close(actual, in_float64(gradient(formula), *operands), 2e-5)


@pytest.mark.cuda_build
def test_forward_mode_works_where_cuda_is_required(operands):
    function = functools.partial(with_backward, implementation="cuda")
    stablehlo = lowered_for("cuda", lambda *xs: jax.jvp(function, xs, xs), *operands)
    assert len(kernel_calls(stablehlo)) == 1
