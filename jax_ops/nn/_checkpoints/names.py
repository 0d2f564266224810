"""The table that says where a checkpoint keeps each parameter, for reading and for writing."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias"}


@dataclasses.dataclass(frozen=True)
class Stored:
    """How a checkpoint holds one parameter.

    Attributes:
      name: The name that transformers writes.
      read_from: For a tensor that files have under several names, those names, best first.
      is_transposed: PyTorch orders the axes of linear and convolution weights the other way round.
      is_zero_if_absent: Whether a file may leave the tensor out.
    """

    name: str
    read_from: tuple[str, ...] = ()
    is_transposed: bool = False
    is_zero_if_absent: bool = False

    def shape_in_file(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[::-1] if self.is_transposed else shape

    def from_file(self, tensor: np.ndarray) -> np.ndarray:
        return tensor.T if self.is_transposed else tensor


# From our dotted paths to transformers', with * for the number of a layer. An entry is for one
# parameter, or for a projection, convolution or norm with all that it holds.
type Names = Mapping[str, str | Stored]


def within(ours: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    """The entries of a part of a model, with that part's two paths put before them."""
    return {f"{ours}.{key}": f"{theirs}.{name}" for key, name in names.items()}


def stored_as(names: Names, path: tuple[Any, ...]) -> Stored:
    """The entry of the parameter at `path`, with its layer's number filled in."""
    pattern = ".".join("*" if isinstance(part, int) else part for part in path)
    if pattern in names:
        entry = names[pattern]
        stored = Stored(entry) if isinstance(entry, str) else entry
    else:
        module, leaf = pattern.rsplit(".", 1)
        stored = Stored(f"{names[module]}.{_LEAVES[leaf]}", is_transposed=leaf == "kernel")
    layers = [part for part in path if isinstance(part, int)]
    return dataclasses.replace(stored, name=stored.name.replace("*", "{}").format(*layers))
