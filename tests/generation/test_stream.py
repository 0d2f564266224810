import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jax_ops import nn
from tests.encoder_decoder.test_generate import LOGITS, Fixed
from tests.generation import cases

FIXED = {"decoder_start_token_id": 4, "max_new_tokens": 5}


@pytest.mark.parametrize("label", ["phrases", "Whisper's prompts"])
def test_it_yields_transformers_tokens_and_scores(label, tmp_path):
    case, expected = cases.CASES[label], cases.expected(label)
    model = nn.load_pretrained(case.checkpoint(tmp_path))
    options = {"max_new_tokens": cases.NEW, "output_scores": True, **case.settings}
    tokens, scores = zip(*nn.stream(model, *case.inputs(), **options), strict=True)
    np.testing.assert_array_equal(np.transpose(tokens), expected["tokens"][:, -cases.NEW :])
    np.testing.assert_allclose(np.transpose(scores), expected["token_scores"], atol=1e-4)


def test_it_draws_the_samples_of_generate_and_stops_with_the_last_row():
    options = FIXED | {"max_new_tokens": 40, "eos_token_id": 1, "num_return_sequences": 3}
    options |= {"do_sample": True, "key": jax.random.key(0)}
    tokens = np.transpose(list(nn.stream(Fixed(), LOGITS[None], **options)))
    whole = np.asarray(nn.generate(Fixed(), LOGITS[None], **options).sequences)[:, 1:]
    assert tokens.shape[1] == np.argmax(whole == 1, axis=1).max() + 1 < 40
    np.testing.assert_array_equal(tokens, whole[:, : tokens.shape[1]])


def test_a_token_comes_before_the_next_is_decoded():
    lengths = []

    def note(tokens, length, logits):
        jax.debug.callback(lambda length: lengths.append(int(length)), length)
        return logits

    tokens = nn.stream(Fixed(), LOGITS[None], logits_processor=note, **FIXED)
    assert [next(tokens).tolist(), next(tokens).tolist()] == [[0], [0]]
    jax.effects_barrier()
    assert lengths == [1, 2]


def test_a_batch_on_explicit_mesh_axes(tiny):
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    case = cases.CASES["T5's prompts"]
    model = jax.device_put(tiny("flan"), NamedSharding(mesh, PartitionSpec()))
    batch = jax.device_put(case.inputs(), NamedSharding(mesh, PartitionSpec("batch")))
    with jax.set_mesh(mesh):
        tokens = list(nn.stream(model, *batch, max_new_tokens=cases.NEW, **case.settings))
    expected = cases.expected("T5's prompts")["tokens"][:, -cases.NEW :]
    np.testing.assert_array_equal(np.transpose(tokens), expected)


def test_nan_raises_unless_the_scores_show_it():
    logits = np.stack([LOGITS, LOGITS * np.nan])
    with pytest.raises(FloatingPointError, match="row 1 met NaN"):
        next(nn.stream(Fixed(), logits, **FIXED))
    _, scores = next(nn.stream(Fixed(), logits, output_scores=True, **FIXED))
    assert np.isnan(scores).tolist() == [False, True]


def test_refusals_come_at_the_call(tiny):
    with pytest.raises(ValueError, match=r"num_beams is 4.*pass num_beams=1"):
        nn.stream(tiny("bart"), [[3]], max_new_tokens=2)
    with pytest.raises(TypeError, match="stream cannot run under jit"):
        jax.jit(lambda logits: nn.stream(Fixed(), logits, **FIXED))(LOGITS[None])
