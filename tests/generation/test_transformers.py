"""Tokens and scores against those that make_fixtures.py took from transformers."""

import numpy as np
import pytest

from jax_ops import nn
from tests.encoder_decoder.cases import pretrained_inputs
from tests.generation import cases


def run(case, folder, **changes):
    model = nn.load_pretrained(case.checkpoint(folder))
    options = {"max_new_tokens": case.new_tokens, "output_scores": True}
    return nn.generate(model, *case.inputs(), **options, **case.settings | changes)


def assert_agrees(out, label, atol=1e-4, *, only_new=False):
    expected = cases.expected(label)
    tokens = np.asarray(out.sequences)
    tokens = tokens[:, -out.token_scores.shape[1] :] if only_new else tokens
    np.testing.assert_array_equal(tokens, expected["tokens"])
    np.testing.assert_allclose(out.token_scores, expected["token_scores"], atol=atol, rtol=0)
    np.testing.assert_allclose(out.scores, expected["scores"], atol=atol, rtol=0)


@pytest.mark.parametrize("label", cases.CASES)
def test_tiny(label, tmp_path):
    case = cases.CASES[label]
    assert_agrees(run(case, tmp_path), label, only_new=case.is_run_alone)


def test_decoder_prompts_padded_on_the_right_come_back_as_given(tmp_path):
    prompts = cases.prompts(2, "right")
    out = run(cases.CASES["BART's prompts"], tmp_path, **prompts)
    assert_agrees(out, "BART's prompts", only_new=True)
    given = np.asarray(out.sequences)[:, : -cases.NEW]
    np.testing.assert_array_equal(given, prompts["decoder_input_ids"].repeat(2, axis=0))


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("label", cases.PRETRAINED_CALLS)
def test_whisper_tiny(label):
    model, (features, _) = nn.load_pretrained(cases.PRETRAINED), pretrained_inputs(cases.PRETRAINED)
    options = {"max_new_tokens": cases.PRETRAINED_NEW_TOKENS, "output_scores": True}
    out = nn.generate(model, features, **options, **cases.PRETRAINED_CALLS[label])
    assert_agrees(out, label, atol=1e-3)


def test_beams_that_use_up_the_vocabulary_keep_their_tokens(tmp_path):
    out, expected = run(cases.EXHAUSTED, tmp_path), cases.expected("exhausted")
    np.testing.assert_array_equal(out.scores, expected["scores"])
    # transformers returns any of the beams that tie at that score. Ours is the best of them.
    np.testing.assert_array_equal(np.sort(out.sequences), np.sort(expected["tokens"]))
    np.testing.assert_array_equal(out.sequences[:, :6], cases.expected("just enough")["tokens"])
