"""Functions of a matrix, differentiated through divided differences (Daleckii and Krein).

With tildes for V^H . V, the first derivative is V (L * E~ + diag(df)) V^H, where df is f's change
with its parameters. Neither it nor the second derivative needs that of V, which may not exist.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jax_ops._linalg import differences, scalar_function
from jax_ops._linalg.linear_map import LinearMap
from jax_ops._linalg.primitive import decompose, with_derivatives
from jax_ops._linalg.products import diagonal_mask, matmul
from jax_ops._linalg.reference import Triangle, adjoint, hermitian
from jax_ops._linalg.scalar_function import ScalarFunction
from jax_ops._linalg.spectrum import Spectrum
from jax_ops._primitive import Arrays, Implementation

# The operands below are a, w, v, the relative tolerance, and then f's parameters.
_FIRST_PARAMETER = 4


def apply(
    a: Array,
    f: Callable[..., ArrayLike],
    args: Arrays,
    rtol: Array | None,
    psd: bool,
    implementation: Implementation,
) -> Array:
    """`V f(w, *args) V^H`."""
    # JAX keeps a jitted function's trace anyway, so nothing that it reads can change.
    run = _apply_compiled if isinstance(f, jax.stages.Wrapped) else _apply
    return run(a, f, args, rtol, psd, implementation)


def _apply(
    a: Array,
    f: Callable[..., ArrayLike],
    args: Arrays,
    rtol: Array | None,
    psd: bool,
    implementation: Implementation,
) -> Array:
    w, v = decompose(
        lax.stop_gradient(a), triangle=Triangle.BOTH, vectors=True, implementation=implementation
    )
    # `args` may have more leading axes than `a`.
    a, w, v, tolerance, *args = _share_batch(a, w, v, 0 if rtol is None else rtol, *args)
    function, parameters = scalar_function.trace(f, w, args)
    return _matrix_function(_Rule(function, psd, rtol is not None), a, w, v, tolerance, *parameters)


_apply_compiled = jax.jit(_apply, static_argnames=("f", "psd", "implementation"))


@jax.jit
def _share_batch(a: Array, w: Array, v: Array, *scalars: Array) -> Arrays:
    """Broadcasting also gives them one sharding, which `vmap` insists on."""
    like, *broadcast = jnp.broadcast_arrays(jnp.zeros_like(w.sum(-1)), *scalars)
    if like.shape != w.shape[:-1]:
        a, v = (jnp.broadcast_arrays(x, like[..., None, None])[0] for x in (a, v))
        w = jnp.broadcast_arrays(w, like[..., None])[0]
    return a, w, v, *broadcast


@jax.jit
def _assemble(v: Array, values: Array) -> Array:
    return matmul(v * values[..., None, :], adjoint(v))


@dataclasses.dataclass(frozen=True)
class _Change:
    """The tangents that count: those of w and v follow from the matrix's."""

    matrix: Array | None
    parameters: dict[int, Array]

    @classmethod
    def of(cls, operands: Arrays, tangents: Iterable[tuple[int, Array]]) -> "_Change":
        real = {i: x for i, x in tangents if jnp.issubdtype(operands[i].dtype, jnp.inexact)}
        parameters = {i - _FIRST_PARAMETER: x for i, x in real.items() if i >= _FIRST_PARAMETER}
        return cls(real.get(0), parameters)


@dataclasses.dataclass(frozen=True)
class _Rule:
    """The matrix function that `f`, `psd` and `rtol` define, and its first two derivatives."""

    f: ScalarFunction
    psd: bool
    truncates: bool

    def spectrum(self, operands: Arrays) -> Spectrum:
        _, w, _, tolerance, *parameters = operands
        return Spectrum(self.f, w, parameters, self.psd, tolerance if self.truncates else None)

    def derivative(self, moved: Sequence[int]) -> LinearMap:
        """Maps the tangents of the operands numbered in `moved` to the result's."""

        def apply(operands: Arrays, inputs: Arrays) -> Arrays:
            return [self._first(operands, _Change.of(operands, zip(moved, inputs, strict=True)))]

        def vary(operands: Arrays, tangents: dict[int, Array], inputs: Arrays) -> Arrays:
            inner = _Change.of(operands, zip(moved, inputs, strict=True))
            return [self._second(operands, inner, _Change.of(operands, tangents.items()))]

        return LinearMap(apply, vary)

    def _first(self, operands: Arrays, change: _Change) -> Array:
        v, spectrum, terms = operands[2], self.spectrum(operands), []
        if change.matrix is not None:
            first = differences.first_differences(*spectrum.sample(orders=1))
            terms.append(first.values * _rotate(v, change.matrix))
        if change.parameters:
            terms.append(_diagonal(v, spectrum.sample(change.parameters, orders=0)[1]))
        return _rotate_back(v, terms, self.f)

    def _second(self, operands: Arrays, inner: _Change, outer: _Change) -> Array:
        a, w, v, *rest = operands
        w, v = with_derivatives(a, w, v)  # For a third derivative.
        spectrum, terms = self.spectrum([a, w, v, *rest]), []
        e, g = (None if x.matrix is None else _rotate(v, x.matrix) for x in (inner, outer))
        if e is not None and g is not None:
            terms.append(differences.second_order_term(e, g, *spectrum.sample(orders=2)))
        for change, other in ((inner, g), (outer, e)):
            if other is not None:
                terms += [
                    other * _moved_differences(spectrum, *x) for x in change.parameters.items()
                ]
        if inner.parameters and outer.parameters:
            _, values = spectrum.sample(inner.parameters, outer.parameters, orders=0)
            terms.append(_diagonal(v, values))
        return _rotate_back(v, terms, self.f)


def _moved_differences(spectrum: Spectrum, index: int, tangent: Array) -> Array:
    """The divided differences of f's change with one parameter.

    They must be linear in `tangent`, so a fixed and irregular one decides which pairs are close.
    """
    parameter = spectrum.parameters[index]
    pattern = 2 + jnp.cos(jnp.arange(parameter.size).reshape(parameter.shape))
    probe = jnp.ones_like(parameter) * pattern.astype(parameter.dtype)
    close = differences.first_differences(*spectrum.sample({index: probe}, orders=1)).close
    return differences.given_close_pairs(close, *spectrum.sample({index: tangent}, orders=1))


def _rotate(v: Array, a_dot: Array) -> Array:
    return matmul(matmul(adjoint(v), hermitian(a_dot, Triangle.BOTH)), v)


def _diagonal(v: Array, entries: Array) -> Array:
    return jnp.where(diagonal_mask(v), entries[..., None, :], 0)


def _rotate_back(v: Array, terms: Arrays, f: ScalarFunction) -> Array:
    if not terms:
        return jnp.zeros_like(v, jnp.result_type(v, f.dtype))
    return matmul(matmul(v, sum(terms[1:], terms[0])), adjoint(v))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _matrix_function(rule: _Rule, *operands: Array) -> Array:
    return _assemble(operands[2], rule.spectrum(operands).values())


@functools.partial(_matrix_function.defjvp, symbolic_zeros=True)
def _matrix_function_jvp(
    rule: _Rule, operands: Arrays, tangents: Sequence[Any]
) -> tuple[Array, Array]:
    moved = [i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]
    (tangent,) = rule.derivative(moved)(operands, [tangents[i] for i in moved])
    return _matrix_function(rule, *operands), tangent
