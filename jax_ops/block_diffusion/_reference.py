"""The five operators on one example, in plain `jax.numpy`."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.nn import sigmoid, silu, softmax, softplus

from jax_ops.block_diffusion._arguments import accumulator
from jax_ops.block_diffusion._rules import Rules, id_mask

_DROPPED = -1e30
_SKIPPED = -1e29  # bfloat16 has no exact -1e30.

einsum = functools.partial(jnp.einsum, precision="highest")


def _is_live(x: Array, length: Array) -> Array:
    """Whether each row of `x` comes before `length`, with the rank of `x`."""
    return lax.broadcasted_iota(jnp.int32, (x.shape[0], *[1] * (x.ndim - 1)), 0) < length


def _cleared(x: Array, length: Array, dtype: jnp.dtype) -> Array:
    """Zeros past `length`, so that not even a NaN there reaches a result or a derivative."""
    return jnp.where(_is_live(x, length), x, 0).astype(dtype)


def _heads(rows: Array, taps: Array, memory: Array) -> tuple[Array, Array, Array]:
    """q, k and v for each value head, from every whole window of `rows`."""
    nv, dk, dv = memory.shape
    count = rows.shape[0] - taps.shape[1] + 1
    u = silu(sum(rows[i : i + count] * taps[None, :, i] for i in range(taps.shape[1])))
    nk = (u.shape[1] - nv * dv) // (2 * dk)
    qk = u[:, : 2 * nk * dk].reshape(count, 2, nk, dk)
    qk = jnp.repeat(qk * lax.rsqrt(jnp.sum(qk * qk, -1, keepdims=True) + 1e-6), nv // nk, axis=2)
    return qk[:, 0], qk[:, 1], u[:, 2 * nk * dk :].reshape(count, nv, dv)


def _decay(a: Array, a_log: Array, dt_bias: Array) -> Array:
    return jnp.exp(-jnp.exp(a_log)[None] * softplus(a + dt_bias[None]))


def _gated_norm(o: Array, z: Array, norm: Array, length: Array, eps: float) -> Array:
    squares = jnp.where(_is_live(o, length), jnp.mean(o * o, -1, keepdims=True), 1)
    y = o * lax.rsqrt(squares + eps) * norm[None, None] * silu(_cleared(z, length, o.dtype))
    return _cleared(y, length, z.dtype)


def preview(*operands: Array, eps: float) -> list[Array]:
    ring, memory, qkv, z, a, length, taps, a_log, dt_bias, norm = operands[:10]
    right_taps, logit_scale, history_bias, history_slope = operands[10:]
    dtype, length = memory.dtype, jnp.clip(length, 0, qkv.shape[0])
    rows = [ring.astype(dtype), _cleared(qkv, length, dtype), jnp.zeros(ring.shape, dtype)]
    q, k, v = _heads(jnp.concatenate(rows), jnp.concatenate([taps, right_taps], 1), memory)

    logits = logit_scale[None, :, None] * einsum("thd,shd->ths", q, k)
    logits = jnp.where(_is_live(qkv, length).T[None], logits, -jnp.inf)
    history = history_bias + history_slope * jnp.log(jnp.maximum(length, 1).astype(dtype) / 32)
    history = jnp.broadcast_to(history[:, None], (*a.shape, 1))
    p = softmax(jnp.concatenate([logits, history], -1))

    decay = _decay(_cleared(a, length, dtype), a_log, dt_bias)
    recalled = decay[..., None] * einsum("thk,hkv->thv", q, memory) * q.shape[-1] ** -0.5
    o = einsum("ths,shv->thv", p[..., :-1], v) + p[..., -1:] * recalled
    return [_gated_norm(o, z, norm, length, eps)]


def commit(*operands: Array, eps: float) -> list[Array]:
    ring, memory, qkv, z, a, length, taps, a_log, dt_bias, norm, b = operands
    dtype, length = memory.dtype, jnp.clip(length, 0, qkv.shape[0])
    rows = jnp.concatenate([ring, _cleared(qkv, length, ring.dtype)])
    q, k, v = _heads(rows.astype(dtype), taps, memory)
    decay = _decay(_cleared(a, length, dtype), a_log, dt_bias)
    beta = sigmoid(_cleared(b, length, dtype))

    def step(old: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, decay, beta, live = row
        new = decay[:, None, None] * old
        delta = beta[:, None] * (v - jnp.sum(k[:, :, None] * new, 1))
        new += k[:, :, None] * delta[:, None, :]
        return jnp.where(live[0], new, old), jnp.sum(q[:, :, None] * new, 1) * q.shape[-1] ** -0.5

    memory, o = lax.scan(step, memory, (q, k, v, decay, beta, _is_live(qkv, length)))
    ring = lax.dynamic_slice_in_dim(rows, length, ring.shape[0])
    return [ring, memory, _gated_norm(o, z, norm, length, eps)]


def _is_chosen(logits: Array, top_k: int) -> Array:
    """Whether each expert is among its row's `top_k`, the lower index first on ties."""
    # lax.top_k would gather a sharded batch, and put -0 after 0. NaN counts as the largest.
    keys = jnp.where(jnp.isnan(logits), -jnp.inf, -lax.stop_gradient(logits))
    experts = lax.broadcasted_iota(jnp.int32, keys.shape, 1)
    last_key, last = (x[:, top_k - 1 : top_k] for x in lax.sort((keys, experts), num_keys=1))
    return (keys < last_key) | ((keys == last_key) & (experts <= last))


def expert_coreset(logits: Array, length: Array, *, top_k: int, top_p: float) -> list[Array]:
    wide = lax.stop_gradient(logits).astype(accumulator(logits))
    mass = jnp.sum(jnp.where(_is_chosen(wide, top_k) & _is_live(wide, length), softmax(wide), 0), 0)
    index = jnp.arange(mass.size)
    is_tied_ahead = (mass[None] == mass[:, None]) & (index[None] < index[:, None])
    is_ahead = (mass[None] > mass[:, None]) | is_tied_ahead
    before, total = jnp.sum(jnp.where(is_ahead, mass[None], 0), 1), jnp.sum(mass)
    # An expert of no mass has the whole total before it, however the sums round.
    is_needed = jnp.where(total > 0, (mass > 0) & (before < top_p * total), top_p > 0)
    is_kept = is_needed | ~jnp.any(is_ahead, 1) | jnp.isnan(total)
    return [jnp.where(is_kept[None], logits, _DROPPED)]


def routing(logits: Array, top_k: int) -> tuple[Array, Array]:
    """Whether each row takes each expert, and the logits of only those."""
    logits = logits.astype(accumulator(logits))
    used = _is_chosen(logits, top_k) & ~(logits <= _SKIPPED)
    return used, jnp.where(used, logits, _DROPPED)


def moe(x: Array, logits: Array, gate: Array, up: Array, down: Array, *, top_k: int) -> list[Array]:
    """Runs every expert on every row, and keeps the chosen ones."""
    dtype = accumulator(x)
    used, kept = routing(logits, top_k)
    weights = softmax(kept).astype(dtype)

    def product(subscripts: str, rows: Array, matrices: Array) -> Array:
        result = einsum(subscripts, rows.astype(dtype), matrices.astype(dtype))
        return jnp.where(used[..., None], result, 0)

    hidden = silu(product("td,edi->tei", x, gate)) * product("td,edi->tei", x, up)
    outputs = product("tei,eid->ted", hidden, down)
    return [jnp.sum(weights[..., None] * outputs, 1).astype(x.dtype)]


def adjusted(
    logits: Array, counts: Array, length: Array, strengths: Array, *, rules: Rules
) -> Array:
    """The logits after the penalties and ramps, with -inf for what is forbidden."""
    dtype, vocab = strengths.dtype, counts.size
    scores = logits[:, :vocab].astype(dtype)
    used = scores - (counts.astype(dtype) * rules.frequency + rules.presence)[None]
    used = jnp.where(used < 0, used * rules.repetition, used / rules.repetition)
    scores = jnp.where(counts[None] > 0, used, scores)
    place = length.astype(dtype) + jnp.arange(scores.shape[0], dtype=dtype) + 1
    for index, (ids, start, window) in enumerate(rules.ramps):
        bonus = strengths[index] * jnp.clip((place - start) / window, 0, 1)
        scores += jnp.where(id_mask(ids, vocab)[None], bonus[:, None], 0)
    return jnp.where(id_mask(rules.forbid, vocab)[None], -jnp.inf, scores)


def pick(*operands: Array, rules: Rules) -> list[Array]:
    scores = adjusted(*operands, rules=rules)
    return choose(scores, scores, rules)


def choose(scores: Array, ranks: Array, rules: Rules) -> list[Array]:
    """Each row's first id of highest rank, and its probability by the scores."""
    ranked = jnp.where(jnp.isnan(ranks), -jnp.inf, lax.stop_gradient(ranks))
    best = jnp.maximum(lax.argmax(ranked, 1, jnp.int32), rules.first_allowed)
    is_best = lax.broadcasted_iota(jnp.int32, scores.shape, 1) == best[:, None]
    return [best, jnp.sum(jnp.where(is_best, softmax(scores), 0), 1)]
