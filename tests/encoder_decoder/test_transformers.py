"""Logits, tokens and scores against those that make_fixtures.py took from transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_ops import nn
from jax_ops.nn._models.t5 import RelativeBias
from tests.encoder_decoder import cases
from tests.encoder_decoder.compare import assert_generated, forward


def search(model, inputs, mask, new_tokens, settings):
    settings = cases.with_batched_prompt(settings, len(inputs))
    return nn.generate(model, inputs, mask, max_new_tokens=new_tokens, **settings)


@pytest.mark.parametrize("name", cases.TINY)
def test_tiny_logits(tiny, name):
    expected = np.load(cases.expected_path(name))
    inputs, mask = cases.tiny_inputs(name)
    logits = forward(tiny(name), inputs, expected["decoder_input_ids"], mask)
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "label"), [(name, label) for name in cases.TINY for label in cases.TINY_SETTINGS[name]]
)
def test_tiny_searches(tiny, name, label):
    model, settings, new_tokens = (
        tiny(name),
        cases.TINY_SETTINGS[name][label],
        cases.TINY_NEW_TOKENS,
    )
    out = search(model, *cases.tiny_inputs(name), new_tokens, settings)
    expected = np.load(cases.expected_path(name))
    assert_generated(out, model, new_tokens, settings, expected, label, atol=1e-4)


@pytest.mark.parametrize("side", ["encoder", "decoder"])
def test_t5_buckets_at_every_distance(side):
    bias = RelativeBias(
        {"num_heads": 1}, two_sided=side == "encoder", param_dtype=jnp.float32, rngs=nnx.Rngs(0)
    )
    bias.table[...] = jnp.arange(32.0)[:, None]
    found = bias(np.array([300]), np.arange(601))
    np.testing.assert_array_equal(found[0, 0, 0], np.load(cases.expected_path("buckets"))[side])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=pytest.mark.large_download if "large" in name else pytest.mark.download
        )
        for name in cases.PRETRAINED
    ],
)
def test_pretrained_checkpoint(name):
    model, expected = nn.load_pretrained(name), np.load(cases.expected_path(name))
    _, new_tokens, searches = cases.PRETRAINED[name]

    # One program, so that the encoder is compiled and run once.
    @jax.jit
    def run(model, inputs, mask):
        logits = model(inputs, expected["decoder_input_ids"], mask)[cases.KEPT_LOGITS]
        return logits, {k: search(model, inputs, mask, new_tokens, s) for k, s in searches.items()}

    logits, outs = run(model, *cases.pretrained_inputs(name))
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-3, rtol=0)
    for label, settings in searches.items():
        assert_generated(outs[label], model, new_tokens, settings, expected, label, atol=1e-3)
