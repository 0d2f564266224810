"""Generation settings, under transformers' names."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from jax_ops.nn._checks import check_integer

# Pairs rather than a dictionary: they are part of a model's static, hashed structure.
type SettingPairs = tuple[tuple[str, Any], ...]

_SPECIAL_TOKENS = ("decoder_start_token_id", "eos_token_id", "pad_token_id")
_TOKEN_LISTS = ("eos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens")
_SINGLE_TOKENS = ("decoder_start_token_id", "pad_token_id", "forced_bos_token_id")

# Settings that would change transformers' tokens, each with the value at which it does not.
_UNSUPPORTED = {
    "bad_words_ids": (),
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": (),
    "guidance_scale": 1,
    "min_p": 0,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "renormalize_logits": False,
    "sequence_bias": (),
    "top_h": None,
    "typical_p": 1,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Checked and hashable, with transformers' defaults."""

    decoder_start_token_id: int | None = None
    eos_token_id: tuple[int, ...] = ()
    pad_token_id: int | None = None
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    min_length: int = 0
    min_new_tokens: int | None = None
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] = ()
    forced_decoder_ids: tuple[tuple[int, int | None], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0

    def __post_init__(self) -> None:
        check_integer("num_beams", self.num_beams, 1)
        for name in ("min_length", "min_new_tokens", "no_repeat_ngram_size", "top_k"):
            check_integer(name, getattr(self, name) or 0, 0)
        for name in ("length_penalty", "repetition_penalty", "temperature", "top_p"):
            value = getattr(self, name)
            self._require(
                name, isinstance(value, numbers.Real) and math.isfinite(value), "a number"
            )
        self._require("do_sample", self.do_sample in (False, True), "True or False")
        self._require(
            "early_stopping",
            self.early_stopping in (False, True, "never"),
            "True, False or 'never'",
        )
        self._require("repetition_penalty", self.repetition_penalty > 0, "a positive number")
        if self.do_sample:
            self._require("temperature", self.temperature > 0, "a positive number")
            self._require("top_p", 0 <= self.top_p <= 1, "a number from 0 to 1")
        forced = self.forced_decoder_ids
        self._require(
            "forced_decoder_ids",
            isinstance(forced, tuple) and all(isinstance(p, tuple) and len(p) == 2 for p in forced),
            "pairs of a position and a token",
        )
        for position, _ in forced:
            check_integer("a position in forced_decoder_ids", position, 1)
        for name, token in self.tokens():
            check_integer(name, token, 0)

    @property
    def padding(self) -> int:
        return next(t for t in (self.pad_token_id, *self.eos_token_id, 0) if t is not None)

    def tokens(self) -> list[tuple[str, int]]:
        """Every token that a setting names, with that setting."""
        named = [(name, getattr(self, name)) for name in _SINGLE_TOKENS]
        named += [(name, token) for name in _TOKEN_LISTS for token in getattr(self, name)]
        named += [("forced_decoder_ids", token) for _, token in self.forced_decoder_ids]
        return [(name, token) for name, token in named if token is not None]

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{name} is {getattr(self, name)!r}; expected {expected}")


_NAMES = [field.name for field in dataclasses.fields(Settings)]


def checkpoint_settings(
    config: Mapping[str, Any], generation_config: Mapping[str, Any] | None = None
) -> SettingPairs:
    """What a checkpoint says on generation. Older ones keep it all in the model's config."""
    source = config if generation_config is None else generation_config
    found = {name: source.get(name) for name in (*_NAMES, *_UNSUPPORTED)}
    for name in _SPECIAL_TOKENS:
        if found[name] is None:
            found[name] = config.get(name)
    return tuple((name, _frozen(value)) for name, value in found.items() if value is not None)


def resolve(defaults: Iterable[tuple[str, Any]], overrides: Mapping[str, Any]) -> Settings:
    """The model's settings under the caller's. None switches a setting off."""
    values = dict(defaults)
    for name, value in overrides.items():
        if name not in _NAMES and not (name in _UNSUPPORTED and value is None):
            raise TypeError(f"unknown generation setting {name!r}; known are {', '.join(_NAMES)}")
        values[name] = 0 if name == "top_k" and value is None else value
    values = {name: _frozen(value) for name, value in values.items() if value is not None}
    for name, neutral in _UNSUPPORTED.items():
        if (value := values.pop(name, neutral)) != neutral:
            raise ValueError(
                f"the checkpoint sets {name}={value!r}, which generate does not implement; pass "
                f"{name}=None to go without it"
            )
    for name in _TOKEN_LISTS:
        if not isinstance(values.get(name, ()), tuple):
            values[name] = (values[name],)
    return Settings(**values)


def _frozen(value: Any) -> Any:
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if isinstance(value, Mapping):
        value = list(value.items())
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple | set | range) else value
