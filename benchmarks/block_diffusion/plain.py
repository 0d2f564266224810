"""The peers: each operator written for speed in plain `jax.numpy`, with no ragged lengths."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import sigmoid, silu, softmax, softplus
from jax.scipy.linalg import solve_triangular

from jax_ops.block_diffusion import DeltaParams, DeltaState, PreviewParams, Ramp

einsum = functools.partial(jnp.einsum, precision="highest")

# Rows in a chunk of the chunked delta rule.
_CHUNK = 64


def _heads(rows: Array, taps: Array, memory: Array) -> tuple[Array, Array, Array]:
    (batch, nv, dk, dv), count = memory.shape, rows.shape[1] - taps.shape[1] + 1
    u = silu(sum(rows[:, i : i + count] * taps[:, i] for i in range(taps.shape[1])))
    qk = u[..., : -nv * dv].reshape(batch, count, 2, -1, dk)
    qk = jnp.repeat(
        qk * lax.rsqrt(jnp.sum(qk * qk, -1, keepdims=True) + 1e-6), nv // qk.shape[3], 3
    )
    return qk[:, :, 0], qk[:, :, 1], u[..., -nv * dv :].reshape(batch, count, nv, dv)


def _log_decay(a: Array, params: DeltaParams) -> Array:
    return -jnp.exp(params.a_log) * softplus(a + params.dt_bias)


def _gated_norm(o: Array, z: Array, params: DeltaParams) -> Array:
    y = o * lax.rsqrt(jnp.mean(o * o, -1, keepdims=True) + 1e-6) * params.norm * silu(z)
    return y.astype(z.dtype)


def preview(
    state: DeltaState, qkv: Array, z: Array, a: Array, params: DeltaParams, own: PreviewParams
) -> Array:
    rows = jnp.concatenate([state.ring, qkv, jnp.zeros_like(state.ring)], 1)
    q, k, v = _heads(rows, jnp.concatenate([params.taps, own.right_taps], 1), state.memory)
    logits = own.logit_scale[:, None] * einsum("bthd,bshd->bths", q, k)
    history = (own.history_bias + own.history_slope * jnp.log(qkv.shape[1] / 32))[:, None]
    p = softmax(jnp.concatenate([logits, jnp.broadcast_to(history, (*a.shape, 1))], -1))
    share = p[..., -1] * jnp.exp(_log_decay(a, params)) * q.shape[-1] ** -0.5
    o = einsum("bths,bshv->bthv", p[..., :-1], v)
    return _gated_norm(o + share[..., None] * einsum("bthk,bhkv->bthv", q, state.memory), z, params)


def commit(
    state: DeltaState, qkv: Array, z: Array, a: Array, b: Array, params: DeltaParams
) -> tuple[DeltaState, Array]:
    """The chunked delta rule, whose scan keeps only the products that need the memory."""
    rows, size = jnp.concatenate([state.ring, qkv], 1), min(_CHUNK, qkv.shape[1])

    def chunked(x: Array) -> Array:
        """[B, T, nv, ...] to [chunks, B, nv, size, ...]."""
        return jnp.moveaxis(x.reshape(len(x), -1, size, *x.shape[2:]), (1, 2), (0, 3))

    q, k, v = map(chunked, _heads(rows, params.taps, state.memory))
    q *= q.shape[-1] ** -0.5
    beta, logs = chunked(sigmoid(b))[..., None], jnp.cumsum(chunked(_log_decay(a, params)), -1)
    gaps = logs[..., :, None] - logs[..., None, :]
    decays = jnp.exp(jnp.where(jnp.tri(size, dtype=bool), gaps, -jnp.inf))
    from_start, to_end = jnp.exp(logs)[..., None], decays[..., -1, :, None]
    coupling = beta * decays * einsum("...id,...jd->...ij", k, k)
    identity = jnp.broadcast_to(jnp.eye(size), coupling.shape)
    inverse = solve_triangular(coupling, identity, lower=True, unit_diagonal=True)
    w, u = (einsum("...ij,...jd->...id", inverse, beta * x) for x in (from_start * k, v))

    def step(memory: Array, chunk: tuple[Array, ...]) -> tuple[Array, Any]:
        w, u, keys, decay = chunk
        delta = u - einsum("bhik,bhkv->bhiv", w, memory)
        return decay * memory + einsum("bhik,bhiv->bhkv", keys, delta), (memory, delta)

    chunks = w, u, to_end * k, from_start[..., -1:, :]
    memory, (memories, deltas) = lax.scan(step, state.memory, chunks)
    o = einsum("...ij,...jv->...iv", decays * einsum("...id,...jd->...ij", q, k), deltas)
    o += einsum("...ik,...kv->...iv", from_start * q, memories)
    y = _gated_norm(jnp.moveaxis(o, (0, 3), (1, 2)).reshape(z.shape), z, params)
    return DeltaState(rows[:, qkv.shape[1] :], memory), y


def _scattered(values: Array, best: Array, experts: int) -> Array:
    return jnp.sum(values[..., None] * jax.nn.one_hot(best, experts), -2)


def expert_coreset(logits: Array, top_k: int, top_p: float) -> Array:
    index = jnp.arange(logits.shape[-1])
    mass = jnp.sum(
        _scattered(*lax.top_k(softmax(logits.astype(jnp.float32)), top_k), index.size),
        1,
        keepdims=True,
    )
    own = mass.mT
    ahead = (mass > own) | ((mass == own) & (index < index[:, None]))
    before = jnp.sum(jnp.where(ahead, mass, 0), -1)[:, None]
    return jnp.where(before < top_p * jnp.sum(mass, -1, keepdims=True), logits, -1e30)


def _routing(logits: Array, top_k: int, dtype: Any) -> Array:
    """`[E, B, T]`: each expert's weight in each row."""
    values, best = lax.top_k(logits, top_k)
    weights = _scattered(softmax(values.astype(jnp.float32)), best, logits.shape[-1])
    return jnp.moveaxis(weights.astype(dtype), -1, 0)


def _mix(x: Array, shares: Array, gate: Array, up: Array, down: Array) -> Array:
    hidden = silu(einsum("btd,edi->ebti", x, gate)) * einsum("btd,edi->ebti", x, up)
    return einsum("ebti,eid->btd", hidden * shares[..., None], down)


def _moe_of_all(x: Array, logits: Array, *weights: Array, top_k: int, taken: int) -> Array:
    return _mix(x, _routing(logits, top_k, x.dtype), *weights)


def _moe_gathered(x: Array, logits: Array, *weights: Array, top_k: int, taken: int) -> Array:
    shares = _routing(logits, top_k, x.dtype)
    _, chosen = lax.top_k(shares.max((1, 2)), taken)
    return _mix(x, shares[chosen], *(w[chosen] for w in weights))


def _moe_sliced(x: Array, logits: Array, *weights: Array, top_k: int, taken: int) -> Array:
    shares = _routing(logits, top_k, x.dtype)

    def add(y: Array, expert: Array) -> tuple[Array, None]:
        own = (lax.dynamic_slice_in_dim(w, expert, 1) for w in (shares, *weights))
        return y + _mix(x, *own).astype(y.dtype), None

    _, chosen = lax.top_k(shares.max((1, 2)), taken)
    return lax.scan(add, jnp.zeros(x.shape, jnp.float32), chosen)[0].astype(x.dtype)


def _moe_ragged(x: Array, logits: Array, *weights: Array, top_k: int, taken: int) -> Array:
    values, best = lax.top_k(logits, top_k)
    order, sizes = jnp.argsort(best.ravel()), jnp.bincount(best.ravel(), length=logits.shape[-1])
    rows, (gate, up, down) = lax.collapse(x, 0, 2)[order // top_k], weights
    hidden = silu(lax.ragged_dot(rows, gate, sizes)) * lax.ragged_dot(rows, up, sizes)
    outputs = lax.ragged_dot(hidden, down, sizes)[jnp.argsort(order)].reshape(*best.shape, -1)
    return jnp.sum(softmax(values.astype(jnp.float32))[..., None] * outputs, 2).astype(x.dtype)


# Each is told how many experts are `taken`, which a real program would have to bound.
MOES: dict[str, Callable[..., Array]] = {
    "all experts": _moe_of_all,
    "gathered": _moe_gathered,
    "sliced": _moe_sliced,
    "ragged_dot": _moe_ragged,
}


def pick(
    logits: Array,
    counts: Array,
    length: Array,
    *,
    frequency: float,
    presence: float,
    repetition: float,
    forbid: list[int],
    ramps: list[Ramp],
) -> tuple[Array, Array]:
    ids, counts = jnp.arange(counts.shape[-1]), counts[:, None]
    used = logits - (counts * frequency + presence)
    scores = jnp.where(
        counts > 0, jnp.where(used < 0, used * repetition, used / repetition), logits
    )
    place = length[:, None, None] + jnp.arange(logits.shape[1])[:, None] + 1
    for ramp in ramps:
        bonus = ramp.strength * jnp.clip((place - ramp.start) / ramp.window, 0, 1)
        for id_ in ramp.ids:
            scores += jnp.where(ids == id_, bonus, 0)
    for id_ in forbid:
        scores = jnp.where(ids == id_, -jnp.inf, scores)
    return jnp.argmax(scores, -1), 1 / jnp.sum(jnp.exp(scores - scores.max(-1, keepdims=True)), -1)


def preview_layer(
    layer: Any, state: DeltaState, x: Array, *, top_p: float, moe: Callable[..., Array]
) -> Array:
    """A Gated DeltaNet layer of the model, with this file's operators in place of ours."""
    mixer, experts, h = layer.mixer, layer.experts, layer.mixer_norm(x)
    z = mixer.z(h).reshape(*x.shape[:2], len(state.memory[0]), -1)
    records = mixer.record(DeltaParams), mixer.record(PreviewParams)
    y = preview(state, mixer.qkv(h), z, mixer.a(h), *records)
    x += mixer.out(y.reshape(*x.shape[:2], -1))
    h = layer.experts_norm(x)
    logits = expert_coreset(experts.router(h), experts.top_k, top_p)
    weights = experts.gate[...], experts.up[...], experts.down[...]
    return x + moe(h, logits, *weights, top_k=experts.top_k) + experts.shared(h)
