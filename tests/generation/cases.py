"""The calls whose results from transformers are kept in fixtures/."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np

from tests.encoder_decoder import cases as encoder_decoder
from tests.nn import llama_cases

EXPECTED = Path(__file__).parent / "fixtures" / "transformers.npz"
KEYS = EXPECTED.with_name("generation_keys.json")
NEW = 8

SPEECH = {
    "_from_model_config": False,
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 13, "<|de|>": 14, "<|fr|>": 15, "<|haw|>": 16, "<|ht|>": 17},
    "task_to_id": {"translate": 19, "transcribe": 20},
    "no_timestamps_token_id": 23,
    "suppress_tokens": [6, 19, 20],
    "forced_decoder_ids": None,
}
FINE_TUNED = SPEECH | {"language": "german", "task": "transcribe"}


def favour_a_moving_target(tokens, length, logits):
    """A processor for NumPy or JAX. It reads the newest token, the first, and the length."""
    target = (tokens[:, length - 1, None] + tokens[:, :1] + length) % logits.shape[1]
    return logits - 0.4 * abs(np.arange(logits.shape[1]) - target)


@dataclasses.dataclass
class Case:
    """A call on a tiny checkpoint.

    Attributes:
      saved: What to change in its generation_config.json.
      is_run_alone: Whether transformers gets a row at a time, since it would count the padding.
    """

    model: str
    settings: dict
    saved: dict = dataclasses.field(default_factory=dict)
    new_tokens: int = NEW
    is_run_alone: bool = False

    def inputs(self):
        if self.model == "llama3":
            return llama_cases.padded(llama_cases.TINY_PROMPTS, "left")
        return encoder_decoder.tiny_inputs(self.model)

    @property
    def folder(self):
        return (llama_cases if self.model == "llama3" else encoder_decoder).FIXTURES / self.model

    def checkpoint(self, parent):
        folder = shutil.copytree(self.folder, Path(parent) / self.model)
        file = folder / "generation_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | self.saved))
        return folder


def prompts(start, side="left"):
    rows = [[start, 9, 4, 17], [start], [start, 5], [start, 12, 12], [start], [start, 7, 20, 8]]
    ids, mask = llama_cases.padded(rows, side, filler=0)
    return {"decoder_input_ids": ids, "decoder_attention_mask": mask}


PHRASES = {
    "bad_words_ids": [[1], [12], [3, 3], [21, 8], [8, 4]],
    "sequence_bias": [[[5], 1.5], [[7], 9.0], [[7], -1.0], [[5, 9], 4.0], [[5, 9, 18], 5.0]],
    "stop_sequences": [[9, 18, 5], [20], [11, 5]],
    "repetition_penalty": 1.3,
}
_BEAMS = {"num_beams": 4, "num_return_sequences": 3}
_PROCESSOR = {"logits_processor": [favour_a_moving_target]}
CASES = {
    "n best": Case("flan", _BEAMS),
    "phrases": Case("llama3", PHRASES, is_run_alone=True),
    "phrases with beams": Case(
        "flan",
        {"num_beams": 4, "stop_sequences": PHRASES["stop_sequences"]},
        saved={"num_beams": 3, "num_return_sequences": 3}
        | {name: PHRASES[name] for name in ("bad_words_ids", "sequence_bias")},
    ),
    "processor": Case("llama3", _PROCESSOR),
    "processor with beams": Case("bart", _PROCESSOR),
    "T5's prompts": Case("flan", prompts(0)),
    "BART's prompts": Case("bart", prompts(2) | {"num_return_sequences": 2}, is_run_alone=True),
    "Whisper's prompts": Case("whisper", prompts(2), saved=FINE_TUNED),
    "the checkpoint's language": Case("whisper", {}, saved=FINE_TUNED),
    "a language by code": Case("whisper", {"language": "haw"}, saved=SPEECH),
    "another task": Case("whisper", {"task": "translate"}, saved=FINE_TUNED),
    "a language for each row": Case(
        "whisper",
        {"language": ["en", "French", "<|de|>", "haitian creole", "haitian", "de"]},
        saved=FINE_TUNED,
    ),
    "a detected language": Case("whisper", {"task": "translate", "num_beams": 2}, saved=SPEECH),
    "one of two forced ends suppressed": Case(
        "t5", {"forced_eos_token_id": [1, 7], "suppress_tokens": [1]}
    ),
}
# The end token is suppressed, so the beams run out of tokens before the limit.
EXHAUSTED = Case(
    "flan",
    {"num_beams": 3, "no_repeat_ngram_size": 1, "suppress_tokens": [1, *range(7, 24)]},
)

PRETRAINED = "openai/whisper-tiny"
PRETRAINED_NEW_TOKENS = 12
PRETRAINED_CALLS = {"german": {"language": "german"}, "detected": {"task": "translate"}}


def expected(label):
    with np.load(EXPECTED) as file:
        return {name: file[f"{label}: {name}"] for name in ("tokens", "token_scores", "scores")}
