"""The arguments and results of a step."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jax_ops._arguments import static_integer
from jax_ops._pytrees import exportable_pytree


@exportable_pytree
@dataclasses.dataclass(frozen=True)
class Banks:
    """The rank x value matrices of a pyramid, or a decay for each of its banks.

    Attributes:
        patch: `[..., H, W, Rp, V]`. It may be None in the coarse-only step.
        coarse: `[..., H / s, W / s, Rc, V]`, for a whole stride s.
        hub: `[..., G, Rg, V]`.
    """

    patch: Any
    coarse: Any
    hub: Any


@exportable_pytree
@dataclasses.dataclass(frozen=True)
class PatchInputs:
    """What each patch writes, and its queries. A query left None is `query`.

    Attributes:
        value: `[..., H, W, V]`.
        query: `[..., H, W, Rp]`, for the patch bank.
        coarse_query: `[..., H, W, Rc]`.
        hub_query: `[..., H, W, Rg]`.
        hub_weights: `[..., H, W, G]`, or None for 1 / G.
    """

    value: Array
    query: Array
    coarse_query: Array | None = None
    hub_query: Array | None = None
    hub_weights: Array | None = None


@exportable_pytree
@dataclasses.dataclass(frozen=True)
class CoarseInputs:
    """What each coarse cell writes, and its queries. A query left None is `query`.

    Attributes:
        value: `[..., H / s, W / s, V]`.
        query: `[..., H / s, W / s, Rc]`, for the coarse bank.
        hub_query: `[..., H / s, W / s, Rg]`.
        hub_weights: `[..., H / s, W / s, G]`, or None for 1 / G.
    """

    value: Array
    query: Array
    hub_query: Array | None = None
    hub_weights: Array | None = None


@exportable_pytree
@dataclasses.dataclass(frozen=True)
class Contexts:
    """What each read found, as `[..., V]` on its reader's grid.

    The patches' three are None in the coarse-only step.
    """

    patch_local: Array | None
    coarse_local: Array
    patch_from_coarse: Array | None
    patch_from_hub: Array | None
    coarse_from_hub: Array


@dataclasses.dataclass(frozen=True)
class Neighborhood:
    """The cells that a local read sums over, as far as they lie inside the grid.

    Attributes:
        radius: How many rows and columns away they may be.
        diagonals: If False, only those in the reader's row or column count.
        self_edges: Whether the reader's own cell counts.
    """

    radius: int = 1
    diagonals: bool = True
    self_edges: bool = True

    def __post_init__(self) -> None:
        static_integer("Neighborhood: radius", self.radius, least=0)
        _check_flags(self, ["diagonals", "self_edges"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Routes:
    """Which reads and writes a step makes. A read that is off gives zeros."""

    patch_local_read: bool = True
    coarse_local_read: bool = True
    patch_from_coarse_read: bool = True
    patch_from_hub_read: bool = True
    coarse_from_hub_read: bool = True
    patch_local_write: bool = True
    coarse_local_write: bool = True
    patch_to_coarse_write: bool = True
    patch_to_hub_write: bool = True
    coarse_to_hub_write: bool = True

    def __post_init__(self) -> None:
        _check_flags(self, list(vars(self)))


def _check_flags(record: object, names: list[str]) -> None:
    for name in names:
        flag = getattr(record, name)
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"{type(record).__name__}: {name} is {flag!r}, expected True or False")
