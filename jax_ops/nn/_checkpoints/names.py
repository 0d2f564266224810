"""The table that says where a checkpoint keeps each parameter, for reading and for writing."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias"}


class Layout(NamedTuple):
    """How the axes of a file's tensor and of our parameter correspond."""

    from_file: Callable[[np.ndarray], np.ndarray]
    to_file: Callable[[np.ndarray], np.ndarray]


SAME = Layout(np.asarray, np.asarray)
# PyTorch orders the axes of linear and convolution weights the other way round.
TRANSPOSED = Layout(np.transpose, np.transpose)
EACH_TRANSPOSED = Layout(np.matrix_transpose, np.matrix_transpose)
DEPTHWISE = Layout(lambda x: x[:, 0], lambda x: x[:, None])
# The axis of a file's tensor along which the parameters that share it lie.
FUSED_AXIS = 1


@dataclasses.dataclass(frozen=True)
class Stored:
    """How a checkpoint holds one parameter.

    Attributes:
      name: The name that transformers writes.
      read_from: For a tensor that files have under several names, those names, best first.
      half: Which half of the tensor it is, 0 or 1, if it shares that with another.
      is_zero_if_absent: Whether a file may leave the tensor out.
    """

    name: str
    read_from: tuple[str, ...] = ()
    layout: Layout = SAME
    half: int | None = None
    is_zero_if_absent: bool = False

    def shape_in_file(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        sizes = list(self.layout.to_file(np.broadcast_to(0, shape)).shape)
        if self.half is not None:
            sizes[FUSED_AXIS] *= 2
        return tuple(sizes)

    def from_file(self, tensor: np.ndarray) -> np.ndarray:
        if self.half is not None:
            tensor = np.split(tensor, 2, FUSED_AXIS)[self.half]
        return self.layout.from_file(tensor)


# From our dotted paths to transformers', with * for the number of a layer. An entry is for one
# parameter, or for a projection, convolution or norm with all that it holds. Those may also be
# entered for one layer, by its number.
type Names = Mapping[str, str | Stored]


def within(ours: str, theirs: str, names: Names) -> dict[str, str | Stored]:
    """The entries of a part of a model, with that part's two paths put before them."""

    def moved(entry: str | Stored) -> str | Stored:
        if isinstance(entry, str):
            return f"{theirs}.{entry}"
        return dataclasses.replace(entry, name=f"{theirs}.{entry.name}")

    return {f"{ours}.{key}": moved(entry) for key, entry in names.items()}


def stored_as(names: Names, path: tuple[Any, ...]) -> Stored:
    """The entry of the parameter at `path`, with its layer's number filled in."""
    pattern = ".".join("*" if isinstance(part, int) else part for part in path)
    if ".".join(map(str, path[:-1])) in names:
        pattern = ".".join(map(str, path))
    if pattern in names:
        entry = names[pattern]
        stored = Stored(entry) if isinstance(entry, str) else entry
    else:
        module, leaf = pattern.rsplit(".", 1)
        layout = TRANSPOSED if leaf == "kernel" else SAME
        stored = Stored(f"{names[module]}.{_LEAVES[leaf]}", layout=layout)
    layers = [part for part in path if isinstance(part, int)]
    return dataclasses.replace(stored, name=stored.name.replace("*", "{}").format(*layers))
