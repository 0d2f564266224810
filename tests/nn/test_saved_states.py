"""States that an earlier version saved still load, and give the outputs that they gave."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.checks import assert_close
from tests.nn.saved_states import CASES, FOLDER, labelled_state, outputs_of


@pytest.mark.parametrize("name", CASES)
def test_a_saved_state_gives_its_outputs(name):
    saved, model = dict(np.load(FOLDER / f"{name}.npz")), CASES[name][0]()
    outputs = [saved.pop(label) for label in list(saved) if label.startswith("output ")]
    shapes = {label: x.shape for label, x in labelled_state(model).items()}
    assert shapes == {label: x.shape for label, x in saved.items()}

    flat = {}
    for label, x in saved.items():
        path, _, dtype = label.split()
        flat[tuple(int(p) if p.isdigit() else p for p in path.split("."))] = jnp.asarray(x, dtype)
    nnx.update(model, nnx.traversals.unflatten_mapping(flat))
    # In bfloat16, compilers differ in which roundings they keep.
    assert_close(outputs_of(name, model), outputs, 2**-5 if "bfloat16" in name else 1e-5)
