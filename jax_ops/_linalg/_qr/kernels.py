"""QR's custom call, and the matrices that it can factor."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops import _extension
from jax_ops._linalg.kernels import most_matrices, solvers_for
from jax_ops._primitive import Arrays, Kernel


def q_columns(m: int, n: int, mode: str) -> int:
    return {"r": 0, "complete": m}.get(mode, jax.core.min_dim(m, n))


def why_unfit(a: jax.ShapeDtypeStruct, *, mode: str) -> str | None:
    linalg, (m, n) = _extension.native.linalg, a.shape
    if mode == "raw":
        return "mode is 'raw', and the kernels keep their reflectors to themselves"
    if jax.export.is_symbolic_dim(m) or jax.export.is_symbolic_dim(n):
        return f"a has the symbolic shape {a.shape}, and the kernels need a known one"
    if min(m, n) == 0:
        return "a is empty"
    if min(m, n) > (limit := solvers_for(a.dtype).limit):
        return f"a has min(m, n) = {min(m, n)}, and the {a.dtype} kernels end at {limit}"
    if max(m, n) > linalg.longest_side:
        return f"a has max(m, n) = {max(m, n)}, and the kernels end at {linalg.longest_side}"
    reals = (m + -m % 4) * max(n, q_columns(m, n, mode)) * (2 if a.dtype.kind == "c" else 1)
    if reals > linalg.most_reals:
        return f"a matrix or its Q has {reals} reals, and the kernels end at {linalg.most_reals}"
    return None


def call(a: Array, *, mode: str) -> Arrays:
    *batch, m, n = a.shape
    columns = q_columns(m, n, mode)
    size = solvers_for(a.dtype).qr_workspace_bytes(most_matrices(a), m, n, columns)
    results = [
        jax.ShapeDtypeStruct((*batch, m, columns), a.dtype),
        jax.ShapeDtypeStruct((*batch, max(min(m, n), columns), n), a.dtype),
        jax.ShapeDtypeStruct((size,), jnp.uint8),
    ]
    q, r, _ = jax.ffi.ffi_call("jax_ops_qr", results)(a)
    return [r] if mode == "r" else [q, r]


KERNELS = {"cuda": Kernel(call, why_unfit)}
