"""The kernels for many rows, forward and backward, beside plain JAX in float32."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import KVCache, cached_attention, explain
from tests.checks import assert_close, assert_same_bits
from tests.kv_cache.samples import TOLERANCES, attend, memory, normal, searched

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("each_card")]


@functools.partial(jax.jit, static_argnames=("implementation", "scale", "is_causal", "window"))
def differentiate(query, cache, *, implementation="cuda", **options):
    """The result, and the gradients of the query, the stored keys and the stored values."""

    def attention(query, key, value):
        own = dataclasses.replace(cache, _key=key, _value=value)
        return cached_attention(query, own, implementation=implementation, **options)

    operands = [query, cache._key, cache._value]
    if implementation == "xla":
        operands = [x.astype(jnp.float32) for x in operands]
    out, pull_back = jax.vjp(attention, *operands)
    return out, *pull_back(query[..., ::-1].astype(out.dtype))


def check(query, cache, **options):
    found = differentiate(query, cache, **options)
    expected = differentiate(query, cache, implementation="xla", **options)
    # A gradient goes through two more roundings: of the result, and of the scores' gradient.
    for factor, x, y in zip((1, 2, 2, 2), found, expected, strict=True):
        assert x.dtype == query.dtype
        assert_close(x, y, factor * TOLERANCES[x.dtype.name])


def padded(rng, spans, slots, kv_heads=2, dim=64, dtype="bfloat16"):
    """Each row's visible slots are one span. The others hold NaN."""
    key, value = normal(rng, 2, len(spans), slots, kv_heads, dim, dtype=dtype)
    visible = np.array(
        [(start <= np.arange(slots)) & (np.arange(slots) < end) for start, end in spans]
    )
    key[~visible] = value[~visible] = np.nan
    return KVCache.from_projected(key, value, visible)


def test_both_directions_take_a_kernel(rng):
    report = explain(
        differentiate, normal(rng, 1, 9, 2, 64, dtype="bfloat16"), padded(rng, [(0, 9)], 9)
    )
    assert [(call.name, call.route) for call in report.calls] == [
        ("jax_ops.cached_attention", "CUDA kernel"),
        ("jax_ops.cached_attention_backward", "CUDA kernel"),
    ]


@pytest.mark.parametrize("dim", [8, 64, 72, 128, 136])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_head_dims(rng, dtype, dim, has_bias):
    cache = padded(rng, [(0, 333), (70, 333), (0, 100)], 333, 2, dim, dtype)
    bias = normal(rng, 2, 200, 333, dtype=dtype) if has_bias else None
    check(normal(rng, 3, 200, 2, dim, dtype=dtype), cache, bias=bias)


@pytest.mark.parametrize(("rows", "group"), [(1, 1), (64, 1), (65, 1), (43, 3), (400, 1), (130, 7)])
@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"window": (70, 3)}, {"window": (1, 1)}], ids=str
)
def test_lengths(rng, rows, group, options):
    cache = padded(rng, [(0, 390), (129, 390), (0, 200), (0, 0)], 390)
    query = normal(rng, 4, rows, 2 * group, 64, dtype="bfloat16")
    for length in (0, 63, 64, 65, 256, 390):
        check(query, cache.truncate(length), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"scale": -0.2},
        {"scale": 0.0},
        {"is_causal": True},
        {"mask": (6, 4, 90, 150)},
        {"bias": (6, 1, 90, 150), "mask": (4, 1, 1)},
        {"bias": (4, 1, 150), "mask": (6, 1, 1, 150), "window": (80, 0)},
    ],
    ids=str,
)
def test_beams_holes_and_terms(rng, options):
    options = dict(options)
    if "bias" in options:
        options["bias"] = normal(rng, *options["bias"])
    if "mask" in options:
        options["mask"] = rng.random(options["mask"]) < 0.7
    sizes = (2, 16, "bfloat16")
    for cache, _ in (searched(rng, 2, 3, 137, 150, *sizes), memory(rng, 2, 3, 150, *sizes)):
        check(normal(rng, 6, 90, 4, 16, dtype="bfloat16"), cache, **options)


@pytest.mark.parametrize("slope", [-0.3, 0.02, 0.1, 0.3])
def test_scores_that_drift_from_tile_to_tile(rng, slope):
    cache, query = (
        padded(rng, [(0, 700)], 700, dtype="float16"),
        normal(rng, 1, 90, 2, 64, dtype="float16"),
    )
    check(query, cache, bias=slope * np.arange(700, dtype=np.float32), is_causal=True)


def test_extreme_scores(rng):
    cache, query = padded(rng, [(0, 150)], 150, 4), normal(rng, 1, 70, 4, 64, dtype="bfloat16")
    lowest = np.finfo(np.float32).min
    bias = np.where(rng.random((4, 1, 150)) < 0.5, lowest, np.float32(0))
    bias[0], bias[1, :, 140], bias[2] = lowest, 1e30, -np.inf
    check(query, cache, bias=bias)
    found, expected = (
        differentiate(query * 2**40, cache, implementation=x)[0] for x in ("cuda", "xla")
    )
    assert_close(found, expected, TOLERANCES["bfloat16"])


@pytest.mark.parametrize("junk", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("name", ["_key", "_value"])
def test_junk_changes_no_bit_of_the_rows_that_do_not_see_it(rng, name, junk):
    cache, query = padded(rng, [(0, 300)], 300), normal(rng, 1, 200, 2, 64, dtype="bfloat16")

    def run(slot, **options):
        stored = getattr(cache, name).at[:, :, slot].set(junk)
        spoiled = dataclasses.replace(cache, **{name: stored})
        return [jax.device_get(differentiate(query, x, **options)) for x in (cache, spoiled)]

    assert_same_bits(*run(77, mask=np.arange(300) != 77))
    assert_same_bits(*run(90, window=(5, 0)))
    clean, spoiled = run(250, is_causal=True)
    assert_same_bits(*([x[:, :150] for x in results[:2]] for results in (clean, spoiled)))
    assert np.isfinite(junk) or np.isnan(spoiled[0][:, 150:].astype(np.float32)).all()


def test_bits_repeat_with_or_without_differentiation(rng):
    cache = padded(rng, [(0, 700), (5, 700)] * 4, 700, 8)
    query = normal(rng, 8, 700, 8, 64, dtype="bfloat16")
    first = jax.device_get(differentiate(query, cache, is_causal=True))
    assert_same_bits(attend(query, cache, is_causal=True), first[0])
    for _ in range(3):
        assert_same_bits(differentiate(query, cache, is_causal=True), first)


def test_an_invalid_row_is_nan(rng):
    cache, _ = memory(rng, 1, 2, 100, 1, 8, "bfloat16")
    cache = jax.jit(KVCache.reorder)(cache, np.array([[0, 2]]))
    out = np.asarray(differentiate(normal(rng, 2, 70, 1, 8, dtype="bfloat16"), cache)[0], float)
    assert np.isfinite(out[0]).all()
    assert np.isnan(out[1]).all()


def test_transformations_around_the_kernels(rng):
    cache = padded(rng, [(0, 80), (3, 70)], 80, 1, 16, "float16")
    queries = normal(rng, 3, 2, 70, 2, 16, dtype="float16")

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(implementation, queries):
        def attention(query):
            return cached_attention(query, cache, implementation=implementation)

        def gradient(query):
            return jax.grad(lambda x: jnp.sum(jnp.sin(attention(x))))(query)

        return (
            jax.vmap(gradient)(queries),
            jax.vmap(jax.vjp(attention, queries[0])[1])(queries)[0],
            jax.jvp(gradient, (queries[0],), (queries[1],))[1],
            jax.grad(lambda x: jnp.vdot(gradient(x), queries[1]))(queries[0]),
        )

    pairs = zip(
        derivatives("cuda", queries), derivatives("xla", queries.astype("float32")), strict=True
    )
    for found, expected in pairs:
        assert_close(found, expected, 4 * TOLERANCES["float16"])
