"""A scalar function and its derivatives at a matrix's eigenvalues, under `psd` and `rtol`."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ops._linalg.scalar_function import ScalarFunction
from jax_ops._primitive import Arrays

# About how far above zero a solver leaves a zero eigenvalue, in units of eps times the largest.
_ROUNDING = 4

type _Function = Callable[[Array, Arrays], Array]  # Of eigenvalues and parameters.


@dataclasses.dataclass(frozen=True)
class Spectrum:
    f: ScalarFunction
    w: Array
    parameters: Arrays
    psd: bool
    rtol: Array | None

    def values(self) -> Array:
        w = jnp.maximum(self.w, 0) if self.psd else self.w
        if self.rtol is None:
            return self.f(w, self.parameters)
        dropped = self._dropped(w)
        return jnp.where(dropped, 0, self.f(_avoiding(dropped, w), self.parameters))

    def sample(self, *changes: dict[int, Array], orders: int) -> Arrays:
        """The eigenvalues as they count, and there a function and its first `orders` derivatives.

        The function is f, differentiated in turn along each of the `changes` of its parameters.
        """
        function: _Function = self.f
        for change in changes:
            function = _along(function, change)
        w, above, is_flat = self._places()
        dropped = self._dropped(w)
        samples = [w, jnp.where(dropped, 0, function(_avoiding(dropped, w), self.parameters))]
        is_flat |= dropped
        for _ in range(orders):
            function = _slope(function)
            found = function(_avoiding(is_flat, above), self.parameters)
            samples.append(jnp.where(is_flat, 0, found))
        return samples

    def _dropped(self, w: Array) -> Array:
        if self.rtol is None:
            return jnp.zeros_like(w, bool)
        return abs(w) <= self.rtol[..., None] * _largest(w)

    def _places(self) -> tuple[Array, Array, Array]:
        """Where values are taken, where slopes are, and which eigenvalues have none."""
        if not self.psd:
            return self.w, self.w, jnp.zeros_like(self.w, bool)
        info, fixed = jnp.finfo(self.w.dtype), lax.stop_gradient(self.w)
        zero, tiny = jnp.zeros_like(fixed), jnp.full_like(fixed, info.tiny)
        slopes = (_slope(self.f)(x, self.parameters) for x in (zero, tiny))
        is_steep = ~jnp.isfinite(sum(slopes, zero))
        # At fixed rank nothing moves within the null space, so any finite slope there will do.
        is_null = is_steep & (fixed <= _ROUNDING * float(info.eps) * _largest(fixed))
        w, motion = jnp.where(is_null, 0, jnp.maximum(fixed, 0)), self.w - fixed
        # Just above zero, a kink that f has there is out of the way.
        return w + motion, jnp.maximum(w, tiny) + motion, is_null


def _largest(w: Array) -> Array:
    return jnp.max(abs(w), axis=-1, keepdims=True, initial=0)


def _avoiding(unused: Array, w: Array) -> Array:
    """Moves unused eigenvalues off zero, where f may have an infinity that would spoil others."""
    largest = _largest(lax.stop_gradient(w))
    return jnp.where(unused, jnp.where(largest > 0, largest, 1), w)


def _slope(function: _Function) -> _Function:
    def slope(w: Array, parameters: Arrays) -> Array:
        return jax.jvp(lambda x: function(x, parameters), (w,), (jnp.ones_like(w),))[1]

    return slope


def _along(function: _Function, change: dict[int, Array]) -> _Function:
    def derivative(w: Array, parameters: Arrays) -> Array:
        def moved(some: dict[int, Array]) -> Array:
            return function(w, [some.get(i, x) for i, x in enumerate(parameters)])

        return jax.jvp(moved, ({i: parameters[i] for i in change},), (change,))[1]

    return derivative
