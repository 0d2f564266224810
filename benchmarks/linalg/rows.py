"""What is measured: a row's input and the two compiled programs that compete on it."""

import dataclasses
import re
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.stages import Compiled

import jax_ops
from benchmarks.linalg import families
from benchmarks.threads import parallel_map

SYNTAX = "BATCHxN[:FAMILY][:DTYPE][:eigvalsh]"
DTYPES = ("float32", "float64", "complex64", "complex128")


@dataclasses.dataclass(frozen=True)
class Row:
    batch: int
    n: int
    family: str = "dense"
    dtype: str = "float32"
    function: str = "eigh"

    @classmethod
    def parse(cls, text: str) -> "Row":
        """Reads `SYNTAX`, as in "640x512:graded 2"."""
        shape, *words = text.split(":")
        sizes = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", shape)
        if sizes is None:
            raise ValueError(f"row is {text!r}, expected {SYNTAX}")
        fields = {}
        for word in words:
            if word in DTYPES:
                fields["dtype"] = word
            elif word in ("eigh", "eigvalsh"):
                fields["function"] = word
            else:
                fields["family"] = word
        families.require(fields.get("family", "dense"), fields.get("dtype", "float32"))
        return cls(int(sizes[1]), int(sizes[2]), **fields)

    def __str__(self) -> str:
        unusual = [word for word in (self.dtype, self.function) if word not in ("float32", "eigh")]
        return ", ".join([f"{self.batch:,} x {self.n}", self.family, *unusual])

    @property
    def input_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.batch, self.n, self.n), self.dtype)

    @property
    def needs_x64(self) -> bool:
        return self.dtype in ("float64", "complex128")

    def matrices(self) -> jax.Array:
        with jax.enable_x64(self.needs_x64):
            return jax.device_put(families.sample(self.family, self.batch, self.n, self.dtype))


class Programs(NamedTuple):
    ours: Compiled
    peer: Compiled

    @property
    def uses_kernel(self) -> bool:
        """False where jax_ops has no kernel for the row, and so calls the peer's solver too."""
        return 'custom_call_target="jax_ops_eigh"' in (self.ours.as_text() or "")


def compile_rows(rows: Iterable[Row]) -> dict[Row, Programs]:
    """Compiles everything up front, since threads doing so later would disturb the timing."""

    def compile_row(row: Row) -> Programs:
        with jax.enable_x64(row.needs_x64):
            functions = (getattr(module, row.function) for module in (jax_ops, jnp.linalg))
            return Programs(*(jax.jit(f).lower(row.input_type).compile() for f in functions))

    shapes = {row: dataclasses.replace(row, family="dense") for row in rows}
    distinct = set(shapes.values())
    programs = dict(zip(distinct, parallel_map(compile_row, distinct), strict=True))
    return {row: programs[shape] for row, shape in shapes.items()}
