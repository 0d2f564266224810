"""The library's dependencies point one way, and its tables of names describe whole files."""

import ast
import graphlib
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jax_ops import nn
from jax_ops.nn._checkpoints.names import stored_as
from tests.encoder_decoder import cases
from tests.nn import llama_cases

CHECKPOINTS = [
    *(cases.FIXTURES / name for name in cases.TINY),
    *(llama_cases.FIXTURES / name for name in llama_cases.TINY),
]
ROOT = Path(nn.__file__).parent
MAY_IMPORT = {
    "_checks": set(),
    "_layers": {"_checks"},
    "_checkpoints": {"_checks", "_layers"},
    "_generation": {"_checks", "_layers"},
    "_models": {"_checks", "_layers", "_checkpoints", "_generation"},
}


def imports_of(file):
    """Those from within the library, also those made only for a type checker."""
    nodes = [n for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.ImportFrom)]
    names = {n.module for n in nodes} | {f"{n.module}.{a.name}" for n in nodes for a in n.names}
    return {name.removeprefix("jax_ops.nn.") for name in names if name.startswith("jax_ops.nn.")}


def test_imports_point_one_way():
    graph = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts): imports_of(file)
        for file in ROOT.rglob("*.py")
        if file != ROOT / "__init__.py"
    }
    graphlib.TopologicalSorter(graph).prepare()
    for module, imported in graph.items():
        part = module.split(".")[0]
        assert {name.split(".")[0] for name in imported} <= {part, *MAY_IMPORT[part]}, module


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
def test_the_table_of_names_gives_back_the_file_that_transformers_wrote(folder):
    model, written = nn.load_pretrained(folder), {}
    for path, param in nnx.to_flat_state(nnx.state(model)):
        stored = stored_as(model._checkpoint_names(), path)
        written[stored.name] = param[...].T if stored.is_transposed else param[...]
    expected = load_file(folder / "model.safetensors")
    assert written.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(written[name], tensor, strict=True)
