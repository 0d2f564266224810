"""The recordings and settings whose segments from transformers are kept in fixtures/."""

from pathlib import Path

import numpy as np

from tests.encoder_decoder.cases import FIXTURES as CLIPS

FIXTURES = Path(__file__).parent / "fixtures"
TINY, PRETRAINED = FIXTURES / "whisper", "openai/whisper-tiny"
RATE = 16_000

# The random checkpoint's window is 40 frames. Its tokens are in the order of a real one's.
WINDOW, BINS, POSITIONS, VOCABULARY = 40, 5, 28, 46
TOKENS = {
    "eos_token_id": 16,
    "pad_token_id": 16,
    "bos_token_id": 16,
    "decoder_start_token_id": 17,
}
GENERATION_CONFIG = {
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 18, "<|de|>": 19},
    "task_to_id": {"translate": 20, "transcribe": 21},
    "prev_sot_token_id": 22,
    "no_timestamps_token_id": 24,
    "forced_decoder_ids": [[1, None], [2, 21]],
    "suppress_tokens": [3, 17, 18, 19, 20, 21, 22, 23],
    "begin_suppress_tokens": [5, 16],
    "max_initial_timestamp_index": 4,
    "max_length": POSITIONS,
}

_SILENCE = {"logprob_threshold": -0.905, "no_speech_threshold": 0.0035}
_CONDITIONED = {"condition_on_prev_tokens": True}
BATCHED = {
    "plain": {},
    "languages": {"language": ["de", "english", "en", "German"], "task": "translate"},
    "short windows": {"task": "translate", "max_new_tokens": 3},
    "beams": {"num_beams": 3, "language": "de"},
}
# With these, transformers lets a batch's recordings affect each other, so it runs each alone.
ALONE = {
    "silence": _SILENCE,
    "conditioned": _CONDITIONED,
    "conditioned silence": _CONDITIONED | _SILENCE,
    "silence with beams": _SILENCE | {"num_beams": 3},
    # These samples are as good as certain.
    "silence when sampling": _SILENCE | {"temperature": 1e-6},
    "unlikely": _CONDITIONED | {"temperature": (0.0, 0.6), "top_k": 1, "logprob_threshold": -1.0},
    "repetitive": _CONDITIONED
    | {"temperature": (0.0, 0.6), "top_k": 1, "compression_ratio_threshold": 1.1},
}
PRETRAINED_SETTINGS = {"plain": {}, "conditioned": _CONDITIONED}


def tiny_batch():
    features = np.random.default_rng(0).standard_normal((4, BINS, 330)).astype(np.float32)
    return features, np.arange(330) < np.array([[330], [41], [207], [118]])


def speech(seconds):
    """Two clips, in turn and with uneven pauses. One of them straddles the mark of 30 s."""
    import soundfile

    clips = [soundfile.read(CLIPS / f"{name}.flac")[0] for name in ("morning", "weather")]
    starts = [0.5, 3, 19, 28, 40, 47, 58.5, 66, 81, 88, 103, 110, 121]
    sound = np.zeros(130 * RATE, np.float32)
    for index, start in enumerate(starts):
        clip = clips[index % 2]
        sound[int(start * RATE) :][: len(clip)] = clip
    return sound[: int(seconds * RATE)]


def pretrained_batch(label):
    from transformers import WhisperFeatureExtractor

    batch = WhisperFeatureExtractor.from_pretrained(PRETRAINED)(
        [speech(seconds) for seconds in ((124, 8, 43) if label == "plain" else (124,))],
        sampling_rate=RATE,
        truncation=False,
        padding="longest",
        return_attention_mask=True,
        return_tensors="np",
    )
    return batch.input_features, batch.attention_mask
