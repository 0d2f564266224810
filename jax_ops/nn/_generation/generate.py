"""`generate`: reads the inputs and searches in one compiled program."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops._pytrees import exportable_pytree
from jax_ops.nn._generation.beams import beam_search
from jax_ops.nn._generation.placement import with_automatic_axes
from jax_ops.nn._generation.protocol import GenerativeModel
from jax_ops.nn._generation.request import Request, make_request
from jax_ops.nn._generation.rules import LogitsProcessor
from jax_ops.nn._generation.search import Found, single_search
from jax_ops.nn._generation.sizes import narrowed
from jax_ops.nn._generation.start import repeat_rows, start


@exportable_pytree
@dataclasses.dataclass(frozen=True)
class Generated:
    """The result of `generate`. Each input has `num_return_sequences` rows, one after another.

    Attributes:
      sequences: `[rows, prompt + max_new_tokens]`, padded after the end token.
      scores: `[rows]`, the new tokens' summed log-probability over `count ** length_penalty`.
      token_scores: With `output_scores`, the terms of that sum, `[rows, max_new_tokens]`.
    """

    sequences: Array
    scores: Array
    token_scores: Array | None = None


def generate(
    model: GenerativeModel,
    inputs: Any,
    attention_mask: Any = None,
    *,
    max_new_tokens: int,
    decoder_input_ids: Any = None,
    decoder_attention_mask: Any = None,
    logits_processor: LogitsProcessor | Sequence[LogitsProcessor] | None = None,
    output_scores: bool = False,
    key: Array | None = None,
    **settings: Any,
) -> Generated:
    """Decodes by greedy search, sampling or beam search.

    Args:
      model: From `load_pretrained`, or any other `GenerativeModel`.
      inputs: Token ids `[batch, length]`, or Whisper's log-mel features `[batch, bins, frames]`.
        For a decoder-only model they are the prompts, padded on either side.
      attention_mask: `[batch, length]`, zero at padding. A row of zeros gets no tokens.
      max_new_tokens: The most tokens to add to the prompt.
      decoder_input_ids: An encoder-decoder's prompt, `[batch, prompt]` or `[1, prompt]`, start
        token included. By default the start token, and Whisper's `language` and `task` if set.
      decoder_attention_mask: Zero at the padding of `decoder_input_ids`, on either side.
      logits_processor: Functions `(tokens, length, logits) -> logits`, traced into the loop. The
        first `length` columns of `tokens` are filled, the prompt's whole width included.
      output_scores: Whether to return `token_scores`.
      key: A JAX random key, needed with `do_sample=True`.
      **settings: Override the checkpoint's generation settings, under transformers' names.
    """
    request = make_request(
        model,
        inputs,
        attention_mask,
        max_new_tokens=max_new_tokens,
        decoder_input_ids=decoder_input_ids,
        decoder_attention_mask=decoder_attention_mask,
        logits_processor=logits_processor,
        output_scores=output_scores,
        key=key,
        given=settings,
    )
    sequences, gains, scores = _generate(model, request)
    return Generated(
        narrowed(sequences, int(request.rules.max_length)),
        scores,
        narrowed(gains, max_new_tokens) if output_scores else None,
    )


@jax.jit
def _generate(model: GenerativeModel, request: Request) -> Found:
    return with_automatic_axes(_search, request.inputs, model, request)


def _search(model: GenerativeModel, request: Request) -> Found:
    """With the prompt as it was given, and `gains` from the first new token on."""
    rules, begun = request.rules, start(model, request)
    search = beam_search if rules.settings.num_beams > 1 else single_search
    sequences, gains, scores = search(begun, rules, request.key)
    returned = rules.settings.num_return_sequences
    prompt = jnp.pad(repeat_rows(begun.prompt, returned), ((0, 0), (0, request.room)))
    scores = jnp.where(repeat_rows(begun.is_empty, returned), 0, scores)
    gains = jax.lax.dynamic_slice_in_dim(gains, rules.prompt_length, request.room, axis=1)
    return Found(
        jnp.where(jnp.arange(prompt.shape[1]) < rules.prompt_length, prompt, sequences),
        jnp.where(rules.is_in_range, gains, jnp.nan),
        jnp.where(rules.is_in_range, scores, jnp.nan),
    )
