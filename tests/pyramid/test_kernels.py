"""The CUDA kernels give the reference's results and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_ops.pyramid import Neighborhood, Routes
from tests.checks import assert_close, assert_same_bits, in_float64
from tests.pyramid import samples
from tests.pyramid.samples import using, with_gradients

pytestmark = pytest.mark.gpu

FLOAT32, BFLOAT16 = 3e-6, 2**-7


def assert_follows_reference(arguments, tolerance=FLOAT32, **options):
    """Differentiation runs the forward kernels out of place, and a plain call in place."""
    expected = in_float64(with_gradients(using("xla", **options)), *arguments)
    step = using("cuda", **options)
    actual, in_place = jax.jit(lambda *xs: (with_gradients(step)(*xs), step(*xs)))(*arguments)
    assert_same_bits(in_place, actual[0])
    assert_close((actual[0], actual[1][:3]), (expected[0], expected[1][:3]), tolerance)
    # The decay's gradient sums over a whole bank, and may be a single number that nearly cancels.
    banks = jax.tree.leaves(arguments[0])
    for bank, got, wanted in zip(
        banks, *map(jax.tree.leaves, (actual[1][3], expected[1][3])), strict=True
    ):
        np.testing.assert_allclose(
            got, wanted, rtol=0, atol=FLOAT32 * (bank.size / got.size) ** 0.5, equal_nan=False
        )


@pytest.mark.parametrize("seed", range(24))
def test_random_routes_neighborhoods_and_shapes(seed):
    arguments, options = samples.random_step(seed, batch=(2,), largest=20)
    assert_follows_reference(arguments, **options)


@pytest.mark.parametrize("seed", range(40, 45))
@pytest.mark.parametrize("bank_dtype", [jnp.float32, jnp.bfloat16])
def test_bfloat16_inputs(seed, bank_dtype):
    arguments, options = samples.random_step(seed, batch=(2,), largest=20)
    assert_follows_reference(samples.cast(arguments, bank_dtype, jnp.bfloat16), BFLOAT16, **options)


SHAPES = {
    "one cell": {"grid": (1, 1), "stride": 1, "ranks": (1, 1, 1), "channels": 1, "hubs": 1},
    "whole tiles": {"grid": (4, 4), "ranks": (16, 16, 16), "channels": 64, "hubs": 16},
    "one past them": {
        "grid": (3, 11),
        "stride": 1,
        "ranks": (17, 33, 9),
        "channels": 33,
        "hubs": 17,
    },
    "many slices": {"grid": (2, 2), "ranks": (2, 4, 3), "channels": 260, "hubs": 2},
    "many hubs": {"grid": (2, 1), "ranks": (2, 2, 2), "channels": 4, "hubs": 70},
    "large stride": {"grid": (1, 2), "stride": 7, "ranks": (4, 9, 4), "channels": 8},
    "widest walk": {"grid": (1, 160), "ranks": (5, 9, 2), "channels": 8},
    "too wide to walk": {"grid": (1, 161), "ranks": (5, 9, 2), "channels": 8},
    "tall and alone": {"grid": (20, 2), "ranks": (5, 9, 2), "channels": 8},
    "fills the device": {"batch": (140,), "grid": (2, 6), "ranks": (12, 8, 8), "channels": 72},
    "teams of hubs": {
        "batch": (70,),
        "grid": (5, 5),
        "ranks": (1, 1, 19),
        "channels": 36,
        "hubs": 15,
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_at_the_kernels_limits(rng, shape):
    assert_follows_reference(samples.arguments(rng, **SHAPES[shape]))


@pytest.mark.parametrize(
    "around", [Neighborhood(2), Neighborhood(3, diagonals=False, self_edges=False)], ids=str
)
def test_a_wide_neighborhood_in_a_batch_that_fills_the_device(rng, around):
    arguments = samples.arguments(rng, (300,), grid=(7, 9), stride=1, ranks=(5, 4, 2), channels=8)
    assert_follows_reference(arguments, patch_neighborhood=around, coarse_neighborhood=around)


@pytest.mark.parametrize("routes", [(), *((name,) for name in samples.ROUTES)], ids=str)
def test_each_route_alone(rng, routes):
    assert_follows_reference(samples.arguments(rng, (2,)), routes=samples.only(*routes))


@pytest.mark.parametrize("seed", range(6))
def test_arrays_that_only_some_batch_axes_share(seed):
    batch = [(2, 3), (3, 1, 2), (2, 2, 3)][seed % 3]
    arguments, options = samples.random_step(seed, batch)
    arguments = samples.partly_shared(np.random.default_rng(seed), arguments, len(batch))
    actual = jax.jit(with_gradients(using("cuda", **options)))(*arguments)
    assert_close(actual, in_float64(with_gradients(using("xla", **options)), *arguments), FLOAT32)


def test_a_batch_of_cotangents_shares_the_operands(rng):
    arguments = samples.arguments(rng, (3,))
    cotangents = jax.tree.map(lambda x: np.stack([x, -2 * x]), using("xla")(*arguments))

    def pulled_back(implementation):
        step = using(implementation, routes=Routes(patch_to_hub_write=False))
        return lambda given, *xs: jax.vmap(jax.vjp(step, *xs)[1])(given)

    actual = jax.jit(pulled_back("cuda"))(cotangents, *arguments)
    assert_close(actual, in_float64(pulled_back("xla"), cotangents, *arguments), FLOAT32)


def test_float32_banks_lose_nothing_to_bfloat16_inputs(rng):
    arguments = samples.cast(samples.arguments(rng, (2,), channels=8), jnp.float32, jnp.bfloat16)
    assert_close(using("cuda")(*arguments)[0], in_float64(using("xla"), *arguments)[0], FLOAT32)


def test_long_sums_of_one_sign_keep_their_accuracy(rng):
    arguments = samples.arguments(rng, grid=(32, 32), ranks=(1, 1, 8), channels=8, hubs=32)
    arguments = jax.tree.map(abs, arguments)
    assert_close(using("cuda")(*arguments), in_float64(using("xla"), *arguments), FLOAT32)


def test_a_nan_reaches_only_its_readers(rng):
    arguments = samples.arguments(rng, grid=(3, 3), channels=8)
    arguments[0].patch[2, 0, 0, 0] = np.nan
    neighborhood = Neighborhood(diagonals=False, self_edges=False)
    _, contexts = using("cuda", patch_neighborhood=neighborhood)(*arguments)
    assert np.argwhere(np.isnan(contexts.patch_local)).tolist() == [[1, 0, 0], [2, 1, 0], [3, 0, 0]]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("field", ["hub_query", "hub_weights"])
def test_a_nan_in_a_hub_route_spoils_what_it_does_in_the_reference(rng, dtype, field):
    arguments = samples.arguments(rng, grid=(3, 3), channels=8)
    getattr(arguments[1], field)[2, 1, 1] = np.nan
    arguments = samples.cast(arguments, dtype, dtype)
    actual, expected = (jax.tree.map(jnp.isnan, using(x)(*arguments)) for x in ("cuda", "xla"))
    assert expected[0].hub.any()
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_a_batch_beyond_the_workspace_is_taken_in_parts(rng):
    few = samples.arguments(rng, (3,), grid=(4, 4), ranks=(64, 64, 1), channels=1, hubs=1)
    order = np.arange(1300) % 3

    @jax.jit
    def gradients(*arguments):
        results, pull_back = jax.vjp(using("cuda"), *arguments)
        return pull_back(results)

    repeated = lambda tree: jax.tree.map(lambda x: np.asarray(x)[order], tree)  # noqa: E731
    assert_close(gradients(*repeated(few)), repeated(gradients(*few)), FLOAT32)


def test_gradients_have_the_same_bits_each_time(rng):
    arguments = samples.arguments(rng, (20,), grid=(3, 3), ranks=(20, 20, 8), channels=96)
    run = jax.jit(with_gradients(using("cuda")))
    assert_same_bits(run(*arguments), run(*arguments))


def test_scan_updates_donated_banks_in_place(rng):
    arguments = samples.arguments(rng, (4,), grid=(4, 4), ranks=(32, 32, 32), channels=64, hubs=8)

    def loop(implementation):
        def run(banks, *rest):
            return lax.scan(lambda b, _: using(implementation)(b, *rest), banks, length=3)

        return run

    compiled = jax.jit(loop("cuda"), donate_argnums=0).lower(*arguments).compile()
    memory, banks = compiled.memory_analysis(), arguments[0]
    assert memory.alias_size_in_bytes == sum(bank.nbytes for bank in jax.tree.leaves(banks))
    assert memory.temp_size_in_bytes < banks.coarse.nbytes
    for bank in jax.tree.leaves(banks):
        shape = f"f32[{','.join(map(str, bank.shape))}]"
        assert not [
            line for line in compiled.as_text().splitlines() if shape in line and " copy(" in line
        ]
    assert_close(compiled(*jax.device_put(arguments)), in_float64(loop("xla"), *arguments), FLOAT32)
