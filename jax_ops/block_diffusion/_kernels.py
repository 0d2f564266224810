"""The custom calls, and the operands that each can serve."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_ops import _extension
from jax_ops._batch import batch_shape, with_batch, with_few_axes
from jax_ops._primitive import Arrays, Kernel
from jax_ops.block_diffusion._rules import Rules, id_mask

# A batch of symbolic size gets the workspace of an endless one, which is still bounded.
_ENDLESS = 2**40


def _native() -> Any:
    return _extension.native.block_diffusion


def _first_cause(types: dict[str, ShapeDtypeStruct], *limits: tuple[str, int, int]) -> str | None:
    """Why the kernels cannot take these operands, or these (name, size, largest size), if so."""
    for name, x in types.items():
        if x.dtype == jnp.float64:
            return f"{name} has dtype float64, and the kernels take float32 and bfloat16"
        if any(map(jax.export.is_symbolic_dim, x.shape)):
            return f"{name} has the symbolic shape {x.shape}, and the kernels need a known one"
        if max(x.shape) > (longest := _native().axis_limit):
            return f"{name} has the shape {x.shape}, and the kernels' axes end at {longest}"
    for name, size, limit in limits:
        if size > limit:
            return f"{name} is {size}, and the kernels end at {limit}"
    return None


def _count(shape: Sequence[int]) -> int:
    count = math.prod(shape)
    return _ENDLESS if jax.export.is_symbolic_dim(count) else count


def _workspace(size: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((size,), jnp.uint8)


def _why_delta_unfit(*types: ShapeDtypeStruct, eps: float) -> str | None:
    _, memory, qkv, *_ = types
    return _first_cause(
        {"qkv": qkv, "state.memory": memory},
        ("dk", memory.shape[1], _native().key_width_limit),
        ("dv", memory.shape[2], _native().value_width_limit),
    )


def _call_preview(*operands: Array, eps: float) -> Arrays:
    z = operands[3]
    y = with_batch(batch_shape(operands, z.ndim - 3), z)
    return jax.ffi.ffi_call("jax_ops_preview", [y])(*operands, eps=np.float32(eps))


def _call_commit(*operands: Array, eps: float) -> Arrays:
    ring, memory, qkv, z, *_ = operands
    batch = batch_shape(operands, z.ndim - 3)
    (rows, channels), (nv, dk, dv) = qkv.shape[-2:], memory.shape[-3:]
    nk = (channels - nv * dv) // (2 * dk)
    size = _native().commit_workspace_bytes(_count(batch), rows, nk, nv, dk, dv)
    results = [*(with_batch(batch, x) for x in (ring, memory, z)), _workspace(size)]
    in_place = {i: i for i in range(2) if operands[i].shape == results[i].shape}
    call = jax.ffi.ffi_call("jax_ops_commit", results, input_output_aliases=in_place)
    return call(*operands, eps=np.float32(eps))[:3]


def _routing_limits(logits: ShapeDtypeStruct, top_k: int) -> list[tuple[str, int, int]]:
    return [("E", logits.shape[1], _native().expert_limit), ("top_k", top_k, _native().top_k_limit)]


def _why_coreset_unfit(
    logits: ShapeDtypeStruct, lengths: ShapeDtypeStruct, *, top_k: int, top_p: float
) -> str | None:
    rows = ("T", logits.shape[0], _native().coreset_row_limit)
    return _first_cause({"logits": logits}, rows, *_routing_limits(logits, top_k))


def _call_coreset(logits: Array, lengths: Array, *, top_k: int, top_p: float) -> Arrays:
    result = with_batch(batch_shape([logits, lengths], lengths.ndim), logits)
    call = jax.ffi.ffi_call("jax_ops_expert_coreset", [result])
    return call(logits, lengths, top_k=np.int32(top_k), top_p=np.float32(top_p))


def _why_moe_unfit(*types: ShapeDtypeStruct, top_k: int) -> str | None:
    _, logits, gate, *_ = types
    return _first_cause({"gate": gate, "logits": logits}, *_routing_limits(logits, top_k))


def _call_moe(*operands: Array, top_k: int) -> Arrays:
    x, _, gate, *_ = operands
    y = with_batch(batch_shape(operands, x.ndim - 2), x)
    experts, width, hidden = gate.shape[-3:]
    size = _native().moe_workspace_bytes(_count(y.shape[:-1]), experts, top_k, width, hidden)
    call = jax.ffi.ffi_call("jax_ops_moe", [y, _workspace(size)])
    return call(*operands, top_k=np.int32(top_k))[:1]


def _why_pick_unfit(
    logits: ShapeDtypeStruct, counts: ShapeDtypeStruct, *_: object, rules: Rules
) -> str | None:
    return _first_cause({"logits": logits, "counts": counts})


def _pick_tables(rules: Rules, vocab: int) -> list[np.ndarray]:
    """The rules as `PickProblem` describes them."""
    ramped = sorted({id_ for ids, _, _ in rules.ramps for id_ in ids}.difference(rules.forbid))
    set_aside = np.append(id_mask([*ramped, *rules.forbid], vocab), np.ones(-vocab % 8, bool))
    has_id = [np.isin(ramped, ids) for ids, _, _ in rules.ramps]
    return [
        np.packbits(set_aside, bitorder="little"),
        np.array([ramped, *has_id], np.int32),
        np.array([span for _, *span in rules.ramps], np.int32).reshape(-1, 2),
    ]


def _call_pick(*operands: Array, rules: Rules) -> Arrays:
    logits, counts, length, _ = operands
    shape = (*batch_shape(operands, length.ndim), logits.shape[-2])
    results = [ShapeDtypeStruct(shape, dtype) for dtype in (jnp.int32, jnp.float32)]
    call = jax.ffi.ffi_call("jax_ops_pick", [*results, _workspace(_native().pick_workspace_bytes)])
    return call(
        *operands,
        *_pick_tables(rules, counts.shape[-1]),
        frequency=np.float32(rules.frequency),
        presence=np.float32(rules.presence),
        repetition=np.float32(rules.repetition),
        first_allowed=np.int32(rules.first_allowed),
    )[:2]


PREVIEW = {"cuda": Kernel(with_few_axes(_call_preview, core_rank=2), _why_delta_unfit)}
COMMIT = {"cuda": Kernel(with_few_axes(_call_commit, core_rank=2), _why_delta_unfit)}
CORESET = {"cuda": Kernel(with_few_axes(_call_coreset, core_rank=2), _why_coreset_unfit)}
MOE = {"cuda": Kernel(with_few_axes(_call_moe, core_rank=2), _why_moe_unfit)}
PICK = {"cuda": Kernel(with_few_axes(_call_pick, core_rank=2), _why_pick_unfit)}
