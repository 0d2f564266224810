"""What the block-diffusion model gains from the layers that it shares with the others."""

import re

import jax
import numpy as np
from flax import nnx

from jax_ops import nn
from tests.checks import assert_close, lowered_for
from tests.nn.saved_states import BLOCKS, built


def preview(model):
    return model.preview(model.empty_state(1, 4), np.array([[11, 3, 11, 7]]))


def test_float32_products_ask_for_full_precision():
    program = lowered_for("cpu", preview, built(nn.BlockDiffusionModel, BLOCKS)())
    products = re.findall(r"stablehlo.dot_general.*", program)
    assert products
    assert all("HIGHEST" in product for product in products)


def test_attention_takes_adapters(rng):
    model = built(nn.BlockDiffusionModel, BLOCKS)()
    nn.add_lora(model, rank=2, alpha=2, targets=["query", "key", "value"], rngs=nnx.Rngs(0))
    model = jax.tree.map(lambda x: jax.numpy.asarray(rng.normal(0, 0.5, x.shape), x.dtype), model)
    unmerged = jax.jit(preview)(model)
    nn.merge_lora(model)
    assert not nnx.state(model, nnx.LoRAParam)
    assert_close(jax.jit(preview)(model), unmerged, 1e-5)
