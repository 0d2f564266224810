"""What a Clover checkpoint's two configs say on generation."""

from typing import Any

from jax_ops.block_diffusion import Ramp
from jax_ops.nn._generation.block_options import Defaults
from jax_ops.nn._generation.settings import checkpoint_settings, frozen
from jax_ops.nn._models.config import Config

_KEYWORDS = {
    "max_new_tokens": "max_new_tokens",
    "frequency": "frequency_penalty",
    "presence": "presence_penalty",
    "repetition": "repetition_penalty",
    "forbid": "suppress_tokens",
    "do_sample": "do_sample",
    "temperature": "temperature",
    "top_k": "top_k",
    "nucleus": "top_p",
}
# The keys of each ramp's strength, start and window.
_STOPPING = ("dllm_length_penalty", "dllm_length_penalty_start", "dllm_length_penalty_window")
_THINKING = ("dllm_think_end_bias", "dllm_think_end_start", "dllm_think_end_window")
_THINK_END = "dllm_think_end_token_id"
_ALGORITHM = "low_confidence"
_READ = {*_KEYWORDS.values(), *_STOPPING, *_THINKING, _THINK_END, "eos_token_id", "pad_token_id"}


def read_defaults(config: Config, generation_config: Config | None) -> Defaults:
    stored = {} if generation_config is None else generation_config
    denoising = config.get("denoising_config") or {}
    common = dict(checkpoint_settings(config, stored))
    has_coreset = config.get("moe_block_coreset_enabled")
    keywords = {ours: frozen(stored.get(theirs)) for ours, theirs in _KEYWORDS.items()} | {
        "block_size": config.get("block_size"),
        "threshold": denoising.get("threshold"),
        "top_p": config["moe_block_coreset_top_p"] if has_coreset else None,
        "stop_ids": _ids(common.get("eos_token_id")) + _ids(stored.get("stop_token_ids")),
    }

    def ramp(ids: Any, strength: str, start: str, window: str) -> Ramp | None:
        if not stored.get(strength):
            return None
        return Ramp(_ids(ids), float(stored[strength]), stored[start], stored[window])

    think_end = stored.get(_THINK_END)
    others = common | {key: frozen(x) for key, x in stored.items() if key.startswith("dllm_")}
    if denoising.get("algorithm", _ALGORITHM) != _ALGORITHM:
        others["algorithm"] = denoising["algorithm"]
    return Defaults(
        keywords=tuple((name, value) for name, value in keywords.items() if value is not None),
        stop_ramp=ramp(common.get("pad_token_id"), *_STOPPING),
        ramp_until_met=None if think_end is None else ramp(think_end, *_THINKING),
        lacking=tuple((key, value) for key, value in others.items() if key not in _READ),
    )


def _ids(value: Any) -> tuple[int, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple) else (value,)
