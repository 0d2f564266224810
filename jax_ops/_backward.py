"""Gives an operator a backward kernel, and keeps its forward mode and higher derivatives.

That takes three primitives. The operator's JVP binds a *tangent* primitive, which is linear and
runs as the reference's JVP. Transposing that binds a *backward* primitive, which has the kernels.
The derivatives of those two come from the reference.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jax_ops._primitive import Arrays, Implementation, Kernel, Operator, Options


class OperatorWithBackward(Operator):
    """An `Operator`, with floating-point operands and results, whose reverse mode is a kernel.

    Args:
        backward_kernels: By platform, the custom calls that map the operands, followed by the
            results' cotangents, to one gradient for each operand. Every gradient has the full
            batch axes; those of shared operands are summed afterwards.
    """

    def __init__(
        self, name: str, *, backward_kernels: Mapping[str, Kernel], **declaration: Any
    ) -> None:
        super().__init__(name, **declaration)
        self._backward_kernels = backward_kernels
        self._tangent = functools.cache(self._declare_tangent)
        self._backward = functools.cache(self._declare_backward)

    def _jvp(
        self,
        primals: Arrays,
        tangents: Sequence[Any],
        *,
        implementation: Implementation,
        options: Options,
        split: Any,
    ) -> tuple[Arrays, Arrays]:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
        keywords: dict[str, Any] = {"implementation": implementation, **dict(options)}
        tangent = self._tangent(tuple(moving))
        return self(*primals, **keywords), tangent(*primals, *moving.values(), **keywords)

    def _declare_tangent(self, moving: tuple[int, ...]) -> Operator:
        """Maps the operands, and the tangents of those in `moving`, to the results' tangents."""
        count = len(self._core_ranks)

        def reference(*operands: Array, **options: Hashable) -> Arrays:
            def function(*moved: Array) -> Arrays:
                changed = dict(zip(moving, moved, strict=True))
                primals = [changed.get(i, x) for i, x in enumerate(operands[:count])]
                return list(self._reference(*primals, **options))

            return jax.jvp(function, tuple(operands[i] for i in moving), operands[count:])[1]

        return _Linear(
            f"{self.name}_tangent",
            transpose=functools.partial(self._transpose, moving),
            core_ranks=[*self._core_ranks, *(self._core_ranks[i] for i in moving)],
            results=lambda *types, **options: self._results(*types[:count], **options),
            reference=reference,
        )

    def _transpose(
        self,
        moving: tuple[int, ...],
        cotangents: Sequence[Any],
        *operands: Any,
        implementation: Implementation,
        options: Options,
        split: Any,
    ) -> list[Array | None]:
        count = len(self._core_ranks)
        primals, tangents = operands[:count], operands[count:]
        rank = self._batch_rank(primals)
        cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
        backward = self._backward(tuple(cotangent.ndim - rank for cotangent in cotangents))
        gradients = backward(*primals, *cotangents, implementation=implementation, **dict(options))

        def summed_to(tangent: Any, gradient: Array) -> Array | None:
            if not ad.is_undefined_primal(tangent):
                return None
            shared = [i for i in range(rank) if tangent.aval.shape[i] != gradient.shape[i]]
            return jnp.sum(gradient, shared, keepdims=True) if shared else gradient

        pairs = zip(tangents, moving, strict=True)
        return [*[None] * count, *(summed_to(tangent, gradients[i]) for tangent, i in pairs)]

    def _declare_backward(self, result_ranks: tuple[int, ...]) -> Operator:
        count = len(self._core_ranks)

        def reference(*operands: Array, **options: Hashable) -> Arrays:
            _, pull_back = jax.vjp(
                lambda *primals: tuple(self._reference(*primals, **options)), *operands[:count]
            )
            return pull_back(operands[count:])

        return Operator(
            f"{self.name}_backward",
            core_ranks=[*self._core_ranks, *result_ranks],
            results=lambda *types, **_: types[:count],
            reference=reference,
            kernels=self._backward_kernels,
        )


class _Linear(Operator):
    """Always runs as its reference, and only carries `implementation` to its transpose."""

    def __init__(self, name: str, *, transpose: Callable[..., Any], **declaration: Any) -> None:
        super().__init__(name, kernels={}, **declaration)
        ad.primitive_transposes[self._primitive] = transpose

    def _choose_kernel(self, *_: Any, **__: Any) -> None:
        return None
