"""`generate`: checks its arguments, then encodes and searches in one compiled program."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jax_ops.nn._checks import (
    as_array,
    as_tokens,
    check_fits,
    check_integer,
    is_concrete,
)
from jax_ops.nn._generation.protocol import GenerativeModel, Traits
from jax_ops.nn._generation.rules import Rules
from jax_ops.nn._generation.search import Past, beam_search, single_search
from jax_ops.nn._generation.settings import Settings, resolve
from jax_ops.nn._layers.cache import DecoderCache


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Generated:
    """The result of `generate`.

    Attributes:
      sequences: `[batch, prompt + max_new_tokens]`, padded after the end token.
      scores: `[batch]`, the new tokens' summed log-probability over `count ** length_penalty`.
    """

    sequences: Array
    scores: Array


def generate(
    model: GenerativeModel,
    inputs: Any,
    attention_mask: Any = None,
    *,
    max_new_tokens: int,
    decoder_input_ids: Any = None,
    key: Array | None = None,
    **settings: Any,
) -> Generated:
    """Decodes by greedy search, sampling or beam search.

    Args:
      model: From `load_pretrained`, or any other `GenerativeModel`.
      inputs: Token ids `[batch, length]`, or Whisper's log-mel features `[batch, bins, frames]`.
      attention_mask: `[batch, length]`, zero at padding.
      max_new_tokens: The most tokens to add to the prompt.
      decoder_input_ids: The prompt, `[batch, prompt]` or `[1, prompt]`, start token included. By
        default the start token alone.
      key: A JAX random key, needed with `do_sample=True`.
      **settings: Override the checkpoint's generation settings, under transformers' names.
    """
    check_integer("max_new_tokens", max_new_tokens, 1)
    traits = Traits.of(model)
    resolved = resolve(traits.generation_settings, settings)
    if resolved.do_sample and key is None:
        raise ValueError("sampling needs a random key, such as key=jax.random.key(0)")
    inputs = traits.check_inputs(inputs)
    if decoder_input_ids is not None and "forced_decoder_ids" not in settings:
        # These spell out the checkpoint's default prompt, which the caller's replaces.
        resolved = dataclasses.replace(resolved, forced_decoder_ids=())
    prompt = _prompt(traits, decoder_input_ids, resolved)
    rules = Rules(resolved, prompt.shape[1], prompt.shape[1] + int(max_new_tokens))
    check_fits("the prompt with max_new_tokens", rules.max_length, traits.max_positions)
    mask = None if attention_mask is None else jnp.asarray(attention_mask)
    return _generate(model, inputs, mask, prompt, key if resolved.do_sample else None, rules)


def _prompt(traits: Traits, decoder_input_ids: Any, settings: Settings) -> Array:
    start = settings.decoder_start_token_id
    if decoder_input_ids is None:
        if start is None:
            raise ValueError("the model names no start token; pass decoder_start_token_id")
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


@functools.partial(jax.jit, static_argnames="rules")
def _generate(
    model: GenerativeModel,
    inputs: Any,
    mask: Array | None,
    prompt: Array,
    key: Array | None,
    rules: Rules,
) -> Generated:
    run = functools.partial(_encode_and_search, rules=rules)
    batch_axis = jax.typeof(jax.tree.leaves(inputs)[0]).sharding.spec[0]
    if batch_axis is not None:
        # With explicit mesh axes, every gather and loop state would need its sharding spelled out.
        run = jax.sharding.auto_axes(run, out_sharding=PartitionSpec(batch_axis))
    return run(model, inputs, mask, prompt, key)


def _encode_and_search(
    model: GenerativeModel,
    inputs: Any,
    mask: Array | None,
    prompt: Array,
    key: Array | None,
    rules: Rules,
) -> Generated:
    # The last token is never fed back, so it needs no slot.
    cache = model.start_cache(inputs, mask, capacity=rules.max_length - 1)
    (batch,) = cache.past[0].valid.shape
    if len(prompt) not in (1, batch):
        raise ValueError(f"decoder_input_ids has {len(prompt)} rows; expected 1 or {batch}")
    prompt = jnp.broadcast_to(prompt.astype(jnp.int32), (batch, rules.prompt_length))
    # The loop feeds the prompt's last token, so a bare start token compiles the decoder only once.
    if rules.prompt_length > 1:
        _, cache = model.step(prompt[:, :-1], cache)
    beams = rules.settings.num_beams
    if beams > 1:
        cache = cache.repeat(beams)

    def advance(tokens: Array, past: Past) -> tuple[Array, Past]:
        # Beams never leave their source, so the memory stays out of the loop's state.
        logits, longer = model.step(tokens[:, None], DecoderCache(past, cache.memory))
        return logits[:, 0].astype(jnp.float32), longer.past

    room = ((0, 0), (0, rules.max_length - rules.prompt_length))
    sequences = jnp.pad(prompt, room, constant_values=rules.settings.padding)
    search = beam_search if beams > 1 else single_search
    return Generated(*search(advance, cache.past, sequences, rules, key))
