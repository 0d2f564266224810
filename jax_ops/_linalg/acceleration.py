"""Runs JAX's own factorizations on our kernels, by replacing their lowering rules."""

import contextlib
import dataclasses
import functools
import threading
import warnings
from typing import Any

import jax
from jax import Array, lax
from jax.interpreters import mlir

from jax_ops import _extension, _jax_internals
from jax_ops._arguments import require_type
from jax_ops._linalg.kernels import KERNELS
from jax_ops._linalg.primitive import decompose
from jax_ops._linalg.reference import Triangle
from jax_ops._primitive import lowering_reference

_EIGH = lax.linalg.eigh_p
_lock = threading.Lock()
_rules_of_jax: dict[str, Any] = {}  # By platform, while they are replaced.


def accelerate(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Makes JAX's own `eigh` run on jax_ops' kernels wherever one fits, in the whole process.

    That reaches `jnp.linalg`, `jax.scipy.linalg`, `jax.lax.linalg` and all that calls them.
    A change clears JAX's caches, so functions that were jitted earlier compile again.

    Returns:
        A context manager, whose exit restores the setting from before this call.
    """
    require_type("accelerate: enabled", enabled, bool)
    return _Restorer(_switch(enabled))


@dataclasses.dataclass(frozen=True)
class _Restorer(contextlib.AbstractContextManager[None]):
    was_enabled: bool

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        _switch(self.was_enabled)


def _switch(enabled: bool) -> bool:
    """Returns the old setting."""
    with _lock:
        if enabled == bool(_rules_of_jax):
            return enabled
        registers = _jax_internals.lowered_afresh(), _jax_internals.lowered_with_devices()
        for platform in KERNELS:
            rules = _jax_internals.lowerings(platform)
            if enabled:
                _rules_of_jax[platform] = rules[_EIGH]
                rule = functools.partial(_lower, platform, rules[_EIGH].rule)
                mlir.register_lowering(_EIGH, rule, platform=platform)
            else:
                rules[_EIGH] = _rules_of_jax.pop(platform)
        for register in registers:
            (register.add if enabled else register.discard)(_EIGH)
        jax.clear_caches()
        return not enabled


def why_left_to_jax(platform: str, a: Any, params: dict[str, Any]) -> str | None:
    """What keeps a call of JAX's eigh off our kernels, or None if nothing does."""
    n = a.shape[-1]
    if not _rules_of_jax:
        return "jax_ops.accelerate() is off"
    if params["algorithm"] is not None:
        return f"the call names the algorithm {params['algorithm'].name}"
    if params["subset_by_index"] not in (None, (0, n)):
        return "the call asks for a subset"
    if a.dtype.itemsize < 4:
        return f"a has dtype {a.dtype}"
    return decompose.why_no_kernel(platform, [a], triangle=Triangle.LOWER, vectors=True)


def _lower(platform: str, rule_of_jax: Any, context: Any, operand: Any, **params: Any) -> Any:
    # Our own reference calls JAX's eigh, and means JAX's solver.
    if not lowering_reference.get():
        if why_left_to_jax(platform, context.avals_in[0], params) is None:
            return mlir.lower_fun(_solve)(context, operand, lower=params["lower"])
        if broken := _extension.why_unusable(platform):
            message = f"jax_ops.accelerate leaves eigh to JAX: {broken}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    return rule_of_jax(context, operand, **params)


def _solve(a: Array, *, lower: bool) -> tuple[Array, Array]:
    triangle = Triangle.LOWER if lower else Triangle.UPPER
    w, v = decompose(a, triangle=triangle, vectors=True, implementation=None)
    return v, w
