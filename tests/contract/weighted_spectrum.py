"""An operator for tests alone, with real custom calls on the CPU and an operand to share.

It is declared twice: with the default JVP, and with a backward kernel.
"""

import functools

import jax
import jax.numpy as jnp

from jax_ops._backward import OperatorWithBackward
from jax_ops._linalg.kernels import KERNELS
from jax_ops._linalg.reference import Triangle
from jax_ops._primitive import Kernel, Operator


def formula(a, weights, *, power=2):
    values = jnp.linalg.eigvalsh(a)
    return values**power * weights, jnp.sum(values * weights)


def _call(eigh, a, weights, *, power):
    (values,) = eigh.call(a, triangle=Triangle.BOTH, vectors=False)
    return values**power * weights, jnp.sum(values * weights, axis=-1)


def _call_backward(eigh, a, weights, d_powers, d_sum, *, power):
    values, vectors = eigh.call(a, triangle=Triangle.BOTH, vectors=True)
    d_values = (d_powers * power * values ** (power - 1) + d_sum[..., None]) * weights
    d_a = jnp.matmul(vectors * d_values[..., None, :], vectors.mT, precision="highest")
    return d_a, d_powers * values**power + d_sum[..., None] * values


def _why_unfit(eigh, a, *_, power):
    return eigh.why_unfit(a)


def _kernels(call):
    return {
        platform: Kernel(functools.partial(call, eigh), functools.partial(_why_unfit, eigh))
        for platform, eigh in KERNELS.items()
    }


_DECLARATION = {
    "core_ranks": [2, 1],
    "results": lambda a, weights, *, power: [weights, jax.ShapeDtypeStruct((), a.dtype)],
    "reference": formula,
    "kernels": _kernels(_call),
}
_operator = Operator("weighted_spectrum", **_DECLARATION)
_with_backward = OperatorWithBackward(
    "weighted_spectrum", backward_kernels=_kernels(_call_backward), **_DECLARATION
)


def weighted_spectrum(a, weights, *, power=2, implementation=None):
    return tuple(_operator(a, weights, power=power, implementation=implementation))


def with_backward(a, weights, *, power=2, implementation=None):
    return tuple(_with_backward(a, weights, power=power, implementation=implementation))
