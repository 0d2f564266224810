"""Every kind of plan for the reduction is right, and every card has one for every size."""

import itertools

import jax
import numpy as np
import pytest

import jax_ops
from benchmarks.linalg import families, plans
from jax_ops._linalg.kernels import solvers_for
from tests.checks import assert_same_bits
from tests.linalg.limits import assert_accurate, assert_same_spectra
from tests.linalg.routes import every_dtype

FAMILIES = ["dense", "graded 12", "rank-deficient", "optimizer factor", "diagonal"]
every_card = pytest.mark.parametrize("card", plans.CARDS)
this_and_every_card = pytest.mark.parametrize("card", [None, *plans.CARDS])


def lines(dtype, count):
    """A size a little short of `count` rows of tiles."""
    return count * solvers_for(dtype).planner(1, plans.limits_of("L4")).tile_side - 3


def assert_plan_is_right(a, legs):
    with plans.forced_plan(legs):
        first, second = (jax.device_get(jax_ops.eigh(a, implementation="cuda")) for _ in range(2))
    try:
        assert_accurate(a, *first, FAMILIES)
        assert_same_bits(first, second)
        if len(a) == len(FAMILIES):
            np.testing.assert_array_equal(first[0][-1], np.sort(np.diag(a[-1]).real))
    except AssertionError as error:
        error.add_note(plans.describe(legs))
        raise


@pytest.mark.gpu
@every_dtype
@this_and_every_card
@pytest.mark.parametrize("link", [x for x in plans.LINKS if x != "woven"])
def test_each_link_from_start_to_end(link, card, dtype):
    """Its smallest team, whose tiles overflow the chip, its largest, and one between."""
    n = lines(dtype, 13 if link == "alone" else 19)
    a = families.one_of_each(FAMILIES, n, dtype)
    with plans.within_limits_of(card):
        legs = [x for x in solvers_for(dtype).planner(len(a)).legs(n) if x.link.name == link]
        if link == "cluster" and not legs:
            pytest.skip("needs clusters")
        legs.sort(key=lambda leg: (leg.team, leg.warps))
        for index in {0, len(legs) // 2, len(legs) - 1}:
            assert_plan_is_right(a, [legs[index]])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "n", [49, 64, 65, 97, 128, 131, 192, 255, 258, 321, 384, 390, 512, 545, 768, 790, 1024]
)
def test_woven_legs_alone_and_between_others(rng, n):
    a, planner = families.one_of_each(FAMILIES, n), solvers_for("float32").planner(len(FAMILIES))
    for leg in planner.legs(n):
        if leg.link.name == "woven":
            assert_plan_is_right(a, [leg])
    for order in (["woven", "alone"], ["alone", "woven"]):
        wanted = itertools.cycle(order)

        def choose(legs, wanted=wanted):
            link = next(wanted)
            return rng.choice([leg for leg in legs if leg.link.name == link] or legs[:1])

        assert_plan_is_right(a, plans.random_plan(rng, planner, n, 3, choose))


@pytest.mark.gpu
@every_dtype
@this_and_every_card
def test_each_link_hands_over_to_each(rng, card, dtype):
    n = lines(dtype, 19)
    a = families.one_of_each(FAMILIES, n, dtype)
    with plans.within_limits_of(card):
        planner = solvers_for(dtype).planner(len(a))
        links = sorted({leg.link.name for leg in planner.legs(n)})
        for pair in itertools.product(links, set(links) - {"streamed"}):
            wanted = iter(pair)

            def choose(legs, wanted=wanted):
                link = next(wanted, None)
                return rng.choice([leg for leg in legs if link in (None, leg.link.name)])

            assert_plan_is_right(a, plans.random_plan(rng, planner, n, 7, choose))


@pytest.mark.gpu
@every_dtype
@every_card
@pytest.mark.parametrize(("batch", "n"), [(3000, 32), (300, 64), (150, 200), (9, 700), (1, 4200)])
def test_the_plans_of_another_card(card, dtype, batch, n):
    a = families.sample("mixed" if batch > 1 else "dense", batch, n, dtype)
    with plans.within_limits_of(card):
        w, v, values_alone = jax.device_get(
            [*jax_ops.eigh(a, implementation="cuda"), jax_ops.eigvalsh(a, implementation="cuda")]
        )
    assert_accurate(a, w, v)
    assert_same_spectra(values_alone, w)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_the_largest_size_on_the_smallest_card(dtype):
    a = families.sample("dense", 1, solvers_for(dtype).limit, dtype)
    with plans.within_limits_of("RTX 4060"):
        w, v = jax.device_get(jax_ops.eigh(a, implementation="cuda"))
    assert_accurate(a, w, v)


@pytest.mark.gpu
def test_a_forced_plan_for_another_size_is_refused():
    legs = solvers_for("float32").planner(1).plan(100)
    with plans.forced_plan(legs), pytest.raises(jax.errors.JaxRuntimeError, match="Configuration"):
        jax.block_until_ready(jax_ops.eigh(np.eye(101), implementation="cuda"))


@pytest.mark.cuda_build
@every_dtype
@every_card
@pytest.mark.parametrize("batch", [1, 7, 1000])
def test_every_card_has_a_plan_for_every_size(card, dtype, batch):
    solvers, multiprocessors = solvers_for(dtype), plans.CARDS[card][0]
    planner = solvers.planner(batch, plans.limits_of(card))
    for n in (solvers.small_limit + 1, 500, 3041, 4097, solvers.limit):
        legs = planner.plan(n)
        assert [leg.size for leg in legs] + [0] == [n] + [leg.final_size for leg in legs]
        for leg in legs:
            assert leg.team == 1 or leg.link.name not in ("cluster", "woven")
            if leg.link.name in plans.MAIL_LINKS:
                # Blocks that wait for each other must all run at once.
                assert leg.teams * leg.team * leg.warps <= 8 * multiprocessors
