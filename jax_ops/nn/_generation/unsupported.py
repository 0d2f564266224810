"""The settings of transformers' that `generate` lacks, and the calls whose tokens they change."""

from collections.abc import Mapping
from typing import Any

# Each with the value at which it does nothing.
_IN_EVERY_SEARCH = {
    "assistant_ensemble_weight": None,
    "constraints": (),
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": (),
    "guidance_scale": 1,
    "is_assistant": False,
    "max_time": None,
    "stop_strings": (),
    "token_healing": False,
    "watermarking_config": None,
}
_IN_SAMPLING = {"epsilon_cutoff": 0, "eta_cutoff": 0, "min_p": 0, "top_h": None, "typical_p": 1}
_WITH_BEAMS = {"num_beam_groups": 1, "renormalize_logits": False}
_WITHOUT_BEAMS = {"dola_layers": None}
_IN_GREEDY_SEARCH = {"penalty_alpha": 0}

UNSUPPORTED = (
    *_IN_EVERY_SEARCH,
    *_IN_SAMPLING,
    *_WITH_BEAMS,
    *_WITHOUT_BEAMS,
    *_IN_GREEDY_SEARCH,
    "cache_implementation",
)
UNSUPPORTED_IN_WHISPER = {"no_speech_threshold": None, "return_timestamps": False}


def refuse_unsupported(
    values: Mapping[str, Any],
    *,
    samples: bool,
    has_beams: bool,
    others: Mapping[str, Any] | None = None,
) -> None:
    """`others` are more settings that the caller lacks, each with its idle value."""
    idle: dict[str, Any] = {**_IN_EVERY_SEARCH, **UNSUPPORTED_IN_WHISPER, **(others or {})}
    idle |= _WITH_BEAMS if has_beams else _WITHOUT_BEAMS
    if samples:
        idle |= _IN_SAMPLING
    elif not has_beams:
        idle |= _IN_GREEDY_SEARCH
    # Every other kind of cache is exact.
    if values.get("cache_implementation") == "quantized":
        idle["cache_implementation"] = None
    for name, neutral in idle.items():
        if (value := values.get(name, neutral)) != neutral:
            raise ValueError(
                f"the checkpoint sets {name}={value!r}, which generate does not implement; pass "
                f"{name}=None to go without it"
            )
