"""The decoding kernel on both sides of each of its internal sizes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops import KVCache, cached_attention
from tests.checks import assert_close, assert_same_bits
from tests.kv_cache import plain
from tests.kv_cache.samples import assert_attends_like, attend, memory, normal, searched

pytestmark = pytest.mark.gpu
check = functools.partial(assert_attends_like, implementation="cuda")


@pytest.mark.usefixtures("each_card")
@pytest.mark.parametrize("dim", [8, 64, 72, 128, 136, 256])
@pytest.mark.parametrize(
    ("query_dtype", "dtype"),
    [
        ("float32", "float32"),
        ("bfloat16", "bfloat16"),
        ("float16", "float16"),
        ("float32", "bfloat16"),
        ("float32", "float16"),
    ],
)
def test_head_dims(rng, query_dtype, dtype, dim):
    cache, copy = memory(rng, 1, 3, 1100, 1, dim, dtype)
    check(copy, normal(rng, 3, 1, 3, dim, dtype=query_dtype), cache)


@pytest.mark.parametrize(
    ("sources", "capacity"), [(1, 20), (2, 130), (1, 4500), (70, 130)], ids=str
)
@pytest.mark.parametrize("options", [{}, {"window": (1030, 1)}, {"window": (17, 0)}], ids=str)
def test_lengths(rng, sources, capacity, options):
    cache, copy = searched(rng, sources, 2, capacity, capacity, 1)
    query = normal(rng, 2 * sources, 2, 2, 8)
    for length in (0, 1, 15, 16, 17, capacity // 2, capacity - 1, capacity):
        check(copy.truncate(length), query, cache.truncate(length), **options)


@pytest.mark.parametrize(
    ("beams", "rows", "group"), [(1, 1, 1), (7, 1, 1), (1, 1, 8), (3, 3, 1), (5, 3, 7), (1, 70, 2)]
)
def test_queries_that_share_a_key_head(rng, beams, rows, group):
    cache, copy = memory(rng, 2, beams, 90, 3, 16, "bfloat16")
    query = normal(rng, 2 * beams, rows, 3 * group, 16, dtype="bfloat16")
    bias = normal(rng, 2 * beams, 3 * group, rows, 90)
    hidden = rng.random((2 * beams, 90)) < 0.2
    check(copy.hide(hidden), query, cache.hide(hidden), bias=bias, is_causal=True)


def test_a_split_call_repeats_its_bits_and_marks_invalid_rows(rng):
    (cache, _), query = memory(rng, 1, 2, 9000, 1, 64), normal(rng, 2, 1, 2, 64)
    first = np.asarray(attend(query, cache, implementation="cuda"))
    spoiled = jax.jit(KVCache.reorder)(cache, np.array([[0, 2]]))
    for _ in range(5):
        out = np.asarray(attend(query, spoiled, implementation="cuda"))
        assert_same_bits(out[0], first[0])
        assert np.isnan(out[1]).all()


def test_split_calls_in_a_loop(rng):
    (cache, copy), queries = memory(rng, 1, 1, 2000, 2, 64), normal(rng, 3, 1, 1, 2, 64)

    def layers(query):
        for _ in range(6):
            query = cached_attention(query, cache, implementation="cuda")
        return query

    expected = queries
    for _ in range(6):
        expected = np.stack([plain.attention(query, copy) for query in expected])
    assert_close(jax.jit(lambda queries: jax.lax.map(layers, queries))(queries), expected, 1e-5)


def test_nested_vmap_over_the_bias_and_the_query(rng):
    (cache, copy), queries = searched(rng, 2, 2, 9, 12), normal(rng, 3, 4, 1, 2, 8)
    biases = normal(rng, 2, 2, 1, 12)

    def one(query, bias):
        return cached_attention(query, cache, bias=bias, implementation="cuda")

    out = jax.jit(jax.vmap(jax.vmap(one, (None, 0)), (0, None)))(queries, biases)
    expected = [[plain.attention(query, copy, bias=b) for b in biases] for query in queries]
    assert_close(out, np.array(expected), 1e-5)


def test_offsets_past_32_bits(rng):
    batch, capacity, kv_heads, dim = 3, 2**20, 4, 256
    last = normal(rng, batch, 1, kv_heads, dim, dtype="bfloat16")

    @jax.jit
    def newest(last):
        key = jnp.pad(last, [(0, 0), (capacity - 1, 0), (0, 0), (0, 0)])
        cache = KVCache.from_projected(key, key)
        return cached_attention(last, cache, window=(0, 0), implementation="cuda")

    np.testing.assert_array_equal(newest(last), last)
