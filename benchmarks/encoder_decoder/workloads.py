"""The models, searches and training steps to time, in transformers' terms."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Workload:
    config: dict[str, Any]
    memory_slots: int
    batch: int = 16
    beams: int = 5
    new_tokens: int = 128

    def inputs(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The encoder's inputs and their mask."""
        rng = np.random.default_rng(0)
        if self.config["model_type"] == "whisper":
            features = (self.batch, self.config["num_mel_bins"], 2 * self.memory_slots)
            return rng.standard_normal(features, np.float32), None
        shape = (self.batch, self.memory_slots)
        return rng.integers(3, self.config["vocab_size"], shape), np.ones(shape, np.int64)

    def labels(self) -> np.ndarray:
        shape = (self.batch, self.new_tokens)
        return np.random.default_rng(1).integers(3, self.config["vocab_size"], shape)

    def settings(self) -> dict[str, Any]:
        # No sequence may end early, so every contender takes the same steps.
        return {
            "num_beams": self.beams,
            "min_new_tokens": self.new_tokens,
            "max_new_tokens": self.new_tokens,
        }


def sizes(width: int, heads: int, layers: int, vocabulary: int) -> dict[str, Any]:
    config = {"d_model": width, "vocab_size": vocabulary}
    config |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
    for side in ("encoder", "decoder"):
        config[f"{side}_attention_heads"] = heads
        config[f"{side}_layers"] = layers
        config[f"{side}_ffn_dim"] = 4 * width
    return config


WORKLOADS = {
    "whisper-large": Workload(
        {
            "model_type": "whisper",
            **sizes(width=1280, heads=20, layers=32, vocabulary=51866),
            "num_mel_bins": 128,
            "max_source_positions": 1500,
            "max_target_positions": 448,
            "begin_suppress_tokens": None,
        },
        memory_slots=1500,
    ),
    "bart-large": Workload(
        {
            "model_type": "bart",
            **sizes(width=1024, heads=16, layers=12, vocabulary=50265),
            "max_position_embeddings": 1024,
            "forced_eos_token_id": None,
        },
        memory_slots=1024,
    ),
}

LORA_RANK = 16
TRAINED = {
    "whisper-large": dataclasses.replace(WORKLOADS["whisper-large"], batch=8),
    "flan-t5-large": Workload(
        {
            "model_type": "t5",
            "d_model": 1024,
            "d_kv": 64,
            "d_ff": 2816,
            "num_heads": 16,
            "num_layers": 24,
            "vocab_size": 32128,
            "feed_forward_proj": "gated-gelu",
            "decoder_start_token_id": 0,
        },
        memory_slots=512,
    ),
}
