"""The attention primitive. One example is a source, so sharding never parts its beams."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops._backward import OperatorWithBackward
from jax_ops._kv_cache import chunks, kernels
from jax_ops._primitive import Arrays, Implementation, Operator

# The query, key, value, table, length, validity, bias and mask.
_CORE_RANKS = [4, 4, 4, 2, 0, 1, 4, 4]
_QUERY_KEY_VALUE, _BIAS = (0, 1, 2), 6


def _results(
    query: jax.ShapeDtypeStruct, key: jax.ShapeDtypeStruct, *_: Any, saves: bool = False, **__: Any
) -> list[jax.ShapeDtypeStruct]:
    return [query, kernels.softmaxes_type(query, key)] if saves else [query]


def _reference(*operands: Array, saves: bool = False, **options: Any) -> Arrays:
    out = chunks.attend(*operands, **options)
    if not saves:
        return [out]
    softmaxes = kernels.softmaxes_type(*operands[:2])
    return [out, jnp.zeros_like(out, softmaxes.dtype, softmaxes.shape)]


class _Attention(OperatorWithBackward):
    def _gradients(
        self,
        moving: tuple[int, ...],
        primals: Arrays,
        others: Arrays,
        implementation: Implementation,
        options: dict[str, Any],
    ) -> Arrays:
        # A primitive would give a shared bias a gradient for every example.
        if _BIAS in moving:
            return chunks.gradients(moving, primals, others[-1], **options)
        # "cuda" insists on a forward kernel alone, since those cover more.
        backward: Implementation = "xla" if implementation == "xla" else None
        return super()._gradients(moving, primals, others, backward, options)

    def _declare_backward(self, other_ranks: tuple[int, ...]) -> Operator:
        return Operator(
            f"{self.name}_backward",
            core_ranks=[*_CORE_RANKS, *other_ranks],
            results=lambda *types, **_: [types[i] for i in _QUERY_KEY_VALUE],
            reference=lambda *xs, **options: chunks.gradients(
                _QUERY_KEY_VALUE, xs[: len(_CORE_RANKS)], xs[-1], **options
            ),
            kernels=self._backward_kernels,
        )


attend = _Attention(
    "cached_attention",
    core_ranks=_CORE_RANKS,
    results=_results,
    reference=_reference,
    kernels=kernels.FORWARD,
    backward_kernels=kernels.BACKWARD,
    saves=True,
)
