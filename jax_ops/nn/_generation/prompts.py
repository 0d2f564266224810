"""The tokens that a search starts from."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jax_ops.nn._checks import as_array, as_tokens, as_visibility, is_concrete
from jax_ops.nn._generation.protocol import Traits
from jax_ops.nn._generation.settings import Settings


def decoder_prompt(traits: Traits, decoder_input_ids: Any, settings: Settings) -> Array:
    """An encoder-decoder's prompt."""
    start = settings.decoder_start_token_id
    if decoder_input_ids is None:
        if start is None:
            raise ValueError(
                "the model names no start token; pass decoder_start_token_id, or give a model that "
                "continues its inputs is_decoder_only = True"
            )
        return as_array([[start]])
    prompt = as_tokens("decoder_input_ids", decoder_input_ids, traits.vocabulary_size)
    must_start = start is not None and not traits.prompt_has_context
    if must_start and is_concrete(prompt) and prompt.is_fully_addressable:
        firsts = np.asarray(prompt)[:, 0]
        if (wrong := firsts[firsts != start]).size:
            raise ValueError(
                f"decoder_input_ids begins with {wrong[0]}; expected the start token, {start}"
            )
    return prompt


def prompt_visibility(attention_mask: Any, shape: tuple[int, ...]) -> Array | None:
    """The mask of a decoder-only model's prompts, each of which needs a token to go on from."""
    with jax.ensure_compile_time_eval():
        visible = as_visibility("attention_mask", attention_mask, shape)
    if visible is not None and is_concrete(visible) and visible.is_fully_addressable:
        (empty,) = np.nonzero(~np.asarray(visible).any(axis=1))
        if empty.size:
            raise ValueError(f"attention_mask hides all of row {empty[0]}; expected a token in it")
    return visible


def padding_first(tokens: Array, visible: Array | None) -> tuple[Array, Array | None]:
    """Moves each row's padding to the left, and keeps its tokens in their order."""
    if visible is None:
        return tokens, None
    visible, tokens = jax.lax.sort_key_val(visible, tokens, is_stable=True)
    return tokens, visible
