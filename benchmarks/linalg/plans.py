"""Makes the solver run another plan than its own, or plan for another card.

These act on the whole process, and on a call when it runs, so its results must be awaited inside.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numpy.random import Generator

from jax_ops import _extension

LINKS = ("alone", "woven", "cluster", "mailbox", "lattice", "streamed")
MAIL_LINKS = ("mailbox", "lattice")

# Multiprocessors, shared bytes for a block and for a multiprocessor, and the largest cluster.
CARDS = {
    "A100": (108, 163 * 1024, 164 * 1024, 1),
    "L4": (58, 99 * 1024, 100 * 1024, 1),
    "RTX 4060": (24, 99 * 1024, 100 * 1024, 1),
}


def limits_of(card: str) -> Any:
    return _extension.native.DeviceLimits(*CARDS[card])


@contextlib.contextmanager
def _overridden(setter: Callable[[Any], None], value: Any) -> Iterator[None]:
    setter(value)
    try:
        yield
    finally:
        setter(None)


def within_limits_of(card: str | None) -> contextlib.AbstractContextManager[None]:
    """None leaves the limits as they are."""
    if card is None:
        return contextlib.nullcontext()
    return _overridden(_extension.native.lower_device_limits, limits_of(card))


def forced_plan(legs: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    """`legs` come from a planner's `legs(size)`, each with its `final_size` set."""
    return _overridden(_extension.native.linalg.force_plan, legs)


def forced_costs(costs: Sequence[float]) -> contextlib.AbstractContextManager[None]:
    return _overridden(_extension.native.linalg.force_costs, costs)


def limited_iterations(most: int) -> contextlib.AbstractContextManager[None]:
    return _overridden(_extension.native.linalg.limit_iterations, most)


def random_plan(
    rng: Generator, planner: Any, n: int, most_lines: int, choose: Callable[[list[Any]], Any]
) -> list[Any]:
    """Legs of at most `most_lines` rows of tiles. `choose` picks each from those that can start."""

    def on_chip(size: int) -> list[Any]:
        return [leg for leg in planner.legs(size) if leg.link.name != "streamed"]

    legs: list[Any] = []
    while n > 0:
        legs.append(choose(on_chip(n) if legs else planner.legs(n)))
        lines_left = (n - 1) // planner.tile_side - int(rng.integers(most_lines))
        n = max(lines_left, 0) * planner.tile_side
        while n > 0 and not on_chip(n):
            n -= planner.tile_side
        legs[-1].final_size = n
    return legs


def describe(legs: Sequence[Any]) -> str:
    return ", ".join(f"{leg.size}: {leg.link.name} {leg.team} x {leg.warps}" for leg in legs)
