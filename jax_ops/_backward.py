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
from jax import Array, lax
from jax.interpreters import ad

from jax_ops._primitive import Arrays, Implementation, Kernel, Operator, Options, in_terms_of


class OperatorWithBackward(Operator):
    """An `Operator`, with floating-point results, whose reverse mode is a kernel.

    Args:
        backward_kernels: By platform, the custom calls that map the operands, followed by what was
            saved and by the results' cotangents, to one gradient for each operand. Every gradient
            has the full batch axes; those of shared operands are summed afterwards.
        saves: Whether differentiation passes the option `saves=True`. That may add results, and all
            results are then saved. Only kernels may read the added ones, so the reference can give
            zeros for them.
    """

    def __init__(
        self,
        name: str,
        *,
        backward_kernels: Mapping[str, Kernel],
        saves: bool = False,
        **declaration: Any,
    ) -> None:
        super().__init__(name, **declaration)
        self._backward_kernels = backward_kernels
        self._saving: dict[str, Any] = {"saves": True} if saves else {}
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
    ) -> tuple[Arrays, Sequence[Any]]:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
        keywords: dict[str, Any] = {"implementation": implementation, **dict(options)}
        was_saving = keywords.pop("saves", False)
        results = self(*primals, **keywords, **self._saving)
        saved = lax.stop_gradient(results) if self._saving else []
        tangent = self._tangent(tuple(moving), self._ranks_beside(primals, saved))
        moved = tangent(*primals, *saved, *moving.values(), **keywords)
        if not was_saving:
            return results[: len(moved)], moved
        still = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[len(moved) :]]
        return results, [*moved, *still]

    def _ranks_beside(self, primals: Arrays, others: Arrays) -> tuple[int, ...]:
        return tuple(x.ndim - self._batch_rank(primals) for x in others)

    def _declare_tangent(self, moving: tuple[int, ...], saved_ranks: tuple[int, ...]) -> Operator:
        """Maps the operands, what was saved, and the tangents in `moving`, to the results'."""
        count = len(self._core_ranks)

        def reference(*operands: Array, **options: Hashable) -> Arrays:
            function, moved = in_terms_of(
                lambda *xs: list(self._reference(*xs, **options)), operands[:count], moving
            )
            return jax.jvp(function, moved, operands[-len(moving) :])[1]

        return _Linear(
            f"{self.name}_tangent",
            transpose=functools.partial(self._transpose, moving),
            core_ranks=[*self._core_ranks, *saved_ranks, *(self._core_ranks[i] for i in moving)],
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
        known, tangents = operands[: -len(moving)], operands[-len(moving) :]
        primals, others = known[:count], [*known[count:], *map(ad.instantiate_zeros, cotangents)]
        rank = self._batch_rank(primals)
        gradients = self._gradients(moving, primals, others, implementation, dict(options))

        def summed_to(tangent: Any, gradient: Array) -> Array | None:
            if not ad.is_undefined_primal(tangent):
                return None
            shared = [i for i in range(rank) if tangent.aval.shape[i] != gradient.shape[i]]
            return jnp.sum(gradient, shared, keepdims=True) if shared else gradient

        return [*[None] * len(known), *map(summed_to, tangents, gradients)]

    def _gradients(
        self,
        moving: tuple[int, ...],
        primals: Arrays,
        others: Arrays,
        implementation: Implementation,
        options: dict[str, Any],
    ) -> Arrays:
        """Those of the operands in `moving`. `others` are what was saved, and the cotangents."""
        backward = self._backward(self._ranks_beside(primals, others))
        gradients = backward(*primals, *others, implementation=implementation, **options)
        return [gradients[i] for i in moving]

    def _declare_backward(self, other_ranks: tuple[int, ...]) -> Operator:
        count = len(self._core_ranks)

        def reference(*operands: Array, **options: Hashable) -> Arrays:
            results, pull_back = jax.vjp(
                lambda *primals: tuple(self._reference(*primals, **options)), *operands[:count]
            )
            return pull_back(operands[-len(results) :])

        return Operator(
            f"{self.name}_backward",
            core_ranks=[*self._core_ranks, *other_ranks],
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
