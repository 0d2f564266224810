"""Every public pytree can be an argument and a result of a serialized program."""

import dataclasses

import jax
import numpy as np
import pytest

from jax_ops import block_diffusion, nn, pyramid
from jax_ops.nn._generation.generate import Generated
from jax_ops.optim._soap import SoapState

STATIC = {
    block_diffusion.Ramp: {"ids": [3, 1], "start": 2, "window": 5},
    nn.AttentionOptions: {"scale": np.float32(0.5), "is_causal": None, "window": (2, 0)}
    | {"implementation": "xla"},
}
PUBLIC = [getattr(part, name) for part in (block_diffusion, nn, pyramid) for name in part.__all__]
PYTREES = [
    kind
    for kind in (*PUBLIC, Generated, SoapState)
    if dataclasses.is_dataclass(kind) and jax.tree_util.is_tree_node(kind)
]


@pytest.mark.parametrize("kind", PYTREES)
def test_a_record_survives_serialization(kind):
    arrays = {field.name: np.float32(i) for i, field in enumerate(dataclasses.fields(kind))}
    record = kind(**arrays | STATIC.get(kind, {}))
    double = jax.jit(lambda tree: jax.tree.map(lambda x: 2 * x, tree))
    program = jax.export.deserialize(jax.export.export(double)(record).serialize())
    assert program.call(record) == double(record)
