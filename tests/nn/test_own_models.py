"""`generate` on models of the caller's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_ops import nn
from tests.nn import llama_cases as cases
from tests.nn.saved_states import BLOCKS, built


def stack(trees):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *trees)


class Scanned(nnx.Module):
    """A Llama that scans over its layers, with their caches stacked in one."""

    is_decoder_only = True

    def __init__(self, model):
        self.model, self.generation_settings = model, model.generation_settings

    def start_cache(self, inputs, attention_mask, *, capacity):
        cache = self.model.start_cache(inputs, attention_mask, capacity=capacity)
        return nn.DecoderCache((stack(cache.past),), ())

    def step(self, tokens, cache):
        model = self.model
        x, past = jax.lax.scan(
            lambda x, own: own[0](x, own[1], positions=model._positions),
            model.embedding[tokens],
            (stack(model.decoder.layers), cache.past[0]),
        )
        return model._logits(model.decoder.norm(x)), nn.DecoderCache((past,), ())


@pytest.fixture(scope="module")
def scanned():
    return Scanned(nn.load_pretrained(cases.FIXTURES / "llama3"))


def test_beam_search_over_caches_stacked_by_layer(scanned):
    ids, mask = cases.padded(cases.TINY_PROMPTS, "right")
    out = nn.generate(scanned, ids, mask, max_new_tokens=cases.TINY_NEW_TOKENS, num_beams=4)
    expected = np.load(cases.expected_path("llama3"))["beams: tokens"]
    np.testing.assert_array_equal(out.sequences, np.hstack([ids, expected]))


def test_clearing_stacked_caches(scanned):
    cache = jax.jit(lambda: scanned.start_cache([[3, 4]], None, capacity=4).clear(start=7))()
    assert cache.length.tolist() == [0, 0]
    assert cache.position.tolist() == [7, 7]
    assert {x.shape[:1] for x in jax.tree.leaves(cache)} == {(2,)}


def test_a_model_without_the_methods_is_named():
    with pytest.raises(TypeError, match="BlockDiffusionModel, which has no method start_cache"):
        nn.generate(built(nn.BlockDiffusionModel, BLOCKS)(), [[1]], max_new_tokens=1)
